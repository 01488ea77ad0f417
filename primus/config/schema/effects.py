"""The tags that say what a key affects. Every field of the schema has one, and all other code goes by them."""

import enum

Effect = enum.Flag(
    "Effect", "LABEL OUTPUT FINDINGS LOSS TOKENS SAMPLES STATE SPEED WORK KERNELS CALIBRATION HELD DERIVED PLANNED"
)

NOTHING = Effect(0)
"""The key only says where a run is started, kept or shown."""
LABEL = Effect.LABEL
"""The key names or describes a choice whose effects other keys hold."""
OUTPUT = Effect.OUTPUT
"""The key decides what a run saves or writes beside its figures."""
FINDINGS = Effect.FINDINGS
"""The key decides what is generated or measured, which is the result of a task that does not train."""

LOSS = Effect.LOSS
"""The key affects the losses or scores. A resume may change it, and records that."""
TOKENS = Effect.TOKENS | LOSS
"""The key decides how the data becomes tokens. A resume compares the tokens themselves, so the files may move."""
SAMPLES = Effect.SAMPLES | LOSS
"""The key decides what the model sees in each step. A resume cannot change it, and a branch can."""
STATE = Effect.STATE | LOSS
"""The key decides what a checkpoint's tensors are. Neither a resume nor a branch can change it."""

SPEED = Effect.SPEED
"""The key affects the time or the memory that a run takes."""
WORK = Effect.WORK | SPEED
"""The key decides what a step computes, holds or sends. `task=measure` tells jobs apart by these keys."""
KERNELS = Effect.KERNELS | WORK
"""The key decides which kernels are compiled and tuned."""
CALIBRATION = Effect.CALIBRATION
"""The key is so basic that a measurement says nothing about a job that differs in it."""

SHAPE = STATE | KERNELS | CALIBRATION
"""The key is a size or a part of the model."""

HELD = Effect.HELD
"""Unless the key is given, a run keeps the value that it began with, whatever the default has become since."""
DERIVED = Effect.DERIVED
"""Unless the key is given, it is derived from others until the run has a checkpoint, and is kept from then on."""
PLANNED = Effect.PLANNED
"""Unless the key is given, Primus chooses it anew at each start, and that does not make it another run."""
