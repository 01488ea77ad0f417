"""Qwen3, dense or with experts: Llama's layers, with a norm on each query and key head."""

from primus.families.decoder import Decoder


class Qwen3(Decoder):
    name = architecture = "qwen3"
