"""flow_matching"""

from primus.objectives import Objective


class O(Objective):
    name = "flow_matching"
