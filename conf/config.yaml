# A run is one option from each group below. Later lines beat earlier ones; after them come
# the site file (conf/site.yaml, or the file that PRIMUS_SITE names) and the command line.
# Every key and its default is in docs/reference/config.md.
defaults:
  - task: train
  - launcher: local
  - container: none
  - backend: torchtitan     # a model may choose another
  - parallelism: fsdp       # a model may choose another
  - precision: bf16         # hw=cpu chooses fp32
  - data: mock
  - model: llama3_tiny
  - objective: null         # by default, that of the data source or the model family
  - hw: cpu                 # replaced by the hardware that is detected
  # AMD's settings for this very combination, if there are any. recipe=none leaves them out.
  # fp8_delayed and mxfp4 take the recipe of fp8 where they have none of their own.
  - optional recipe: ${backend}/${model}/${hw}_${precision}
  - _self_
