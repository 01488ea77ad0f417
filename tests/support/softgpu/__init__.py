"""A software GPU: a `cuda` device for the CPU build of torch that calls itself one of AMD's cards.

It is not a GPU. docs/reference/software-gpu.md says what it can and cannot show, and what each module here does.
"""
