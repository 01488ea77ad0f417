# Split each layer over parallelism.tp ranks, and shard over the rest.
dp_shard: -1
tp: 2
