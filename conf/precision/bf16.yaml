# BF16 compute; weights, gradients and optimizer state stay in float32.
dtype: bfloat16
