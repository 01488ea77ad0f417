# @package _global_
# Direct preference optimisation: the default of data=preference.
objective: dpo
