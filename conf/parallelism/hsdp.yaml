# Shard within a node and replicate across nodes. A single node gets two replicas.
dp_shard: -1
dp_replicate: -1
