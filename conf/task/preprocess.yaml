# @package _global_
# Tokenise data.path into the cache, and train nothing.
task: preprocess
