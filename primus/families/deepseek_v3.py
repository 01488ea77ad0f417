"""deepseek_v3"""

from primus.families import Family


class F(Family):
    name = "deepseek_v3"
