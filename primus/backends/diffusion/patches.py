"""What diffusers needs in order to load in AMD's image. Importing this applies it, and must come first."""

import importlib.util

if importlib.util.find_spec("torchao"):
    import torchao.quantization

    # The image's torchao calls itself 0.15 and is older. diffusers goes by the number, and imports the newer name.
    if not hasattr(torchao.quantization, "FqnToConfig"):
        torchao.quantization.FqnToConfig = torchao.quantization.ModuleFqnToConfig
