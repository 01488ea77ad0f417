# @package _global_
# What model=ORG/NAME and model=FOLDER start from, unless a shipped model has the same shape.
