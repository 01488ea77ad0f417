# The layout that the planner estimates to be fastest among those that fit. Degrees that you give are kept.
dp_shard: -1
