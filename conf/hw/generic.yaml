# @package _global_
# Any other GPU. Its peak speed is unknown, so MFU is not reported.
hw:
  precisions: [fp32, bf16, fp8, fp8_delayed, fp8_rowwise, mxfp8, mxfp4]  # narrowed to what the detected GPU has
