# 4-bit linear layers with one scale per 32 values (MI350X and MI355X).
scaling: mx
bits: 4
