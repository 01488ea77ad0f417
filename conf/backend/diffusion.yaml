# The diffusers library: Wan 2.1 and 2.2.
