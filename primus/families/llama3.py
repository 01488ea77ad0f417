"""llama3"""

from primus.families import Family


class F(Family):
    name = "llama3"
