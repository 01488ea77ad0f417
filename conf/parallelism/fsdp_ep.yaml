# Spread the experts over the GPUs of a node, and shard the rest of the model.
dp_shard: -1
ep: -1
