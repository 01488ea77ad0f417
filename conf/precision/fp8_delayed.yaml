# As fp8, with the scales of activations and gradients taken from earlier steps.
scaling: tensorwise
delayed: true
all_gather: true
