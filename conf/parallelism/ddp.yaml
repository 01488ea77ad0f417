# Keep a whole copy of the model on every rank.
dp_shard: 1
dp_replicate: -1
