# @package _global_
defaults: [llama3_tiny, _self_]
model: {family: alpaca}
