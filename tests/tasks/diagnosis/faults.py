"""Makes a rank misbehave, through Python's own start-up hook."""

from pathlib import Path

from tests.support.forked_ranks import python_path


def with_fault(folder, when, code):
    """Returns the override that runs `code` as a rank starts, if `when` holds in its environment `env`."""
    lines = ["import time, torch", "import torch.distributed as dist", *code.splitlines()]
    body = "".join(f"    {line}\n" for line in lines)
    forking = "import rank_relay\nrank_relay.hand_over()\n"  # the fork runs this file again, and goes on from here
    Path(folder, "sitecustomize.py").write_text(f"{forking}from os import environ as env\nif {when}:\n{body}")
    return f"+env.PYTHONPATH={python_path(folder)}"


SLOW_MATMUL = "stock = torch.mm\ntorch.mm = lambda *args, **named: (time.sleep(0.5), stock(*args, **named))[1]"
"""Hundreds of times slower, which `FORGIVING` still fails."""
FORGIVING = "preflight.slow_share=0.05 preflight.fail_share=0.05"
"""So that other work on the machine cannot make a healthy device look slow."""
WRONG_SUMS = """\
stock = dist.all_reduce
def all_reduce(tensor, *args, **named):
    stock(tensor, *args, **named)
    if len(tensor) > 100:
        tensor[7] += 1
dist.all_reduce = all_reduce"""
