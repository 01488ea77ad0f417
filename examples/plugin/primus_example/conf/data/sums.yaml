# @package _global_
# Lines such as 27+15=42, made up as they are needed.
data:
  kind: sums
plugins:
  sums:
    digits: 2
