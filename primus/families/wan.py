"""wan"""

from primus.families import Family


class F(Family):
    name = "wan"
    objective = "flow_matching"
