# @package _global_
# Put the tokens or latents of data.path into the cache, and train nothing.
task: preprocess
