"""What the drivers' tools print."""


def agent(number, name, product, kind, gib, units="", properties=""):
    pools = "".join(
        f"    Pool {pool}      \n      Size:      {size}({size:#x}) KB     \n"
        for pool, size in enumerate([gib * 2**20 - 16384] * 2 + [64], 1)
    )
    return (
        f"*******   \nAgent {number}    \n*******   \n  Name:    {name}   \n  Marketing Name:    {product}   \n"
        f"  Vendor Name:  AMD  \n  Device Type:    {kind}    \n  Compute Unit:    {units}   \n"
        f"  Memory Properties:   {properties}\n  Pool Info:  \n{pools}"
        f"  ISA Info:  \n    ISA 1  \n      Name:    amdgcn-amd-amdhsa--gfx9-4-generic:sramecc+\n"
    )


def rocminfo(arch, product, gib, count=8, units=""):
    gpus = [agent(2 + number, arch, product, "GPU", gib, units) for number in range(count)]
    return "".join(["ROCk module is loaded\n", agent(1, "AMD EPYC 9654", "AMD EPYC 9654", "CPU", 1024), *gpus])


def amd_smi(arch, product, mib, units, count=8):
    asic = {"market_name": product, "oam_id": "N/A", "num_compute_units": units, "target_graphics_version": arch}
    return [{"gpu": gpu, "asic": asic, "vram": {"size": {"value": mib, "unit": "MB"}}} for gpu in range(count)]


def ibv_devinfo(**states):
    return "".join(
        f"hca_id:\t{name}\n\ttransport:\t\t\tInfiniBand (0)\n\t\tport:\t1\n\t\t\tstate:\t\t\t{state} (4)\n\n"
        for name, state in states.items()
    )
