# Float32 throughout.
dtype: float32
