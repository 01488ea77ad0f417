"""next_token"""

from primus.objectives import Objective


class O(Objective):
    name = "next_token"
