# Shard weights, gradients and optimizer state over every rank.
dp_shard: -1
