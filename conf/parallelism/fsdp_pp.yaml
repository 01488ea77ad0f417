# Split the layers into parallelism.pp stages, and shard over the rest.
dp_shard: -1
pp: 2
