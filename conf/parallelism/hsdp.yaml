# Shard within a node and replicate across nodes. On one node: two replicas.
dp_shard: -1
dp_replicate: -1
