"""qwen3"""

from primus.families import Family


class F(Family):
    name = "qwen3"
