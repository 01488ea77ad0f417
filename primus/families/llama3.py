"""Llama 3, and the models that have its layers, such as SmolLM2."""

from primus.families.decoder import Decoder


class Llama3(Decoder):
    name = architecture = "llama3"
