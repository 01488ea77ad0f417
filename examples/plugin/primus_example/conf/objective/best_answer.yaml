# @package _global_
# Rejection sampling: the model is trained on the best of its own answers to each sum.
objective: best_answer
plugins:
  best_answer:
    tries: 4
    temperature: 1.0
