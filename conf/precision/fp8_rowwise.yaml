# FP8 linear layers with one scale per row: slower than fp8, and more tolerant of outliers.
scaling: rowwise
