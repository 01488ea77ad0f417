# @package _global_
# The defaults that model=ORG/NAME and model=FOLDER start from, unless a shipped model has the same shape.
