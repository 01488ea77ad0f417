"""What is trained on, and how."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from primus.config.schema.effects import (
    CALIBRATION,
    DERIVED,
    FINDINGS,
    HELD,
    KERNELS,
    LABEL,
    LOSS,
    NOTHING,
    OUTPUT,
    PLANNED,
    SAMPLES,
    SHAPE,
    SPEED,
    STATE,
    TOKENS,
    WORK,
)
from primus.config.schema.ranges import (
    BelowOne,
    Count,
    Degree,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Real,
    Size,
    Text,
    TokenCount,
)

CheckpointingPolicy = Literal["auto", "none", "gemms", "projections", "attention", "selective", "full"]
Undecayed = Literal["norms", "biases", "embeddings"]


@dataclass(frozen=True)
class Data:
    name: Annotated[Text, LABEL] = "mock"
    kind: Annotated[Text, SAMPLES] = "mock"
    """Where samples come from: `mock`, `text`, `tokens`, `hub`, `chat`, `preference`, `video`, or a plug-in's."""
    path: Annotated[Text | tuple[Text, ...] | None, TOKENS] = None
    """A file, folder or glob, or a list of them; for `data=hub`, and also for chats, a dataset's name; for
    `data=video`, a manifest or a folder."""
    weights: Annotated[tuple[Positive, ...] | None, SAMPLES] = None
    """Each path's share of the samples; by default its share of the tokens."""
    field: Annotated[Text | None, TOKENS] = None
    """The column that holds the text, ids, messages or caption; found by itself where that is unambiguous."""
    tokenizer: Annotated[Text, TOKENS] = "bytes"
    """`bytes` (built in), or a Hugging Face name or folder."""
    tokenizer_revision: Annotated[Text | None, TOKENS | HELD] = None
    """The branch, tag or commit of a tokenizer on the Hub. A run records the commit, and keeps to it."""
    trust_remote_code: Annotated[StrictBool, NOTHING] = False
    """Whether a tokenizer's own Python files may be run. `model.trust_remote_code=true` allows that too."""
    shuffle: Annotated[StrictBool, SAMPLES] = True
    """Whether samples come in a seeded random order, new for each epoch."""
    holdout: Annotated[BelowOne | None, SAMPLES | DERIVED] = None
    """RankGroup of local text, chats or clips kept for evaluation; by default 0.01 if `eval.every` is set, else 0."""
    eval_path: Annotated[Text | None, LOSS] = None
    """Local text, chats or clips to evaluate on, in place of `holdout`."""
    cache_dir: Annotated[Text | None, NOTHING] = None
    """Where tokens or latents are kept; by default under `primus` in the user's cache folder."""
    workers: Annotated[Degree | None, NOTHING] = None
    """Cores that tokenise text on each node; by default all that the process may use."""
    reader_version: Annotated[Literal[1, 2, 3], TOKENS | HELD] = 3
    """The rules by which files become samples. A run keeps those that it began with."""
    revision: Annotated[Text | None, TOKENS | HELD] = None
    """The branch, tag or commit of the hub dataset. A run records the commit, and keeps to it; for several datasets,
    as `NAME@COMMIT,NAME@COMMIT`."""
    subset: Annotated[Text | None, TOKENS] = None
    """The hub dataset's configuration."""
    split: Annotated[Text, TOKENS] = "train"
    """The hub dataset's split to train on."""
    eval_split: Annotated[Text, LOSS] = "validation"
    """The hub dataset's split to evaluate on."""
    chat_template: Annotated[Text | None, TOKENS] = None
    """What renders a conversation: `chatml`, `plain`, `raw`, a Jinja file, or the name or folder of a model that has
    one. By default the tokenizer's own."""
    template_date: Annotated[Text, TOKENS] = "2025-01-01"
    """Today's date, for a chat template that asks for it. It is fixed so that a run's tokens are."""
    template_kwargs: Annotated[dict[str, Any], TOKENS] = dataclasses.field(default_factory=dict, hash=False)
    """Variables for the chat template, such as `enable_thinking`. A record's `chat_template_kwargs` beat them."""
    template_sha256: Annotated[Text | None, TOKENS | HELD] = None
    """The hash of the chat template that the launch checked. The run keeps a copy, and holds to it."""
    metadata: Annotated[Text | tuple[Text, ...], TOKENS] = ()
    """Columns or fields of chats that say nothing to the model, and are passed over. Usual ones, such as `id`, are
    known."""
    max_left_out: Annotated[Fraction, NOTHING] = 0.05
    """The largest share of the trained tokens that may be lost to conversations that are too long for a sample, or of
    the clips that may be left out."""
    reasoning: Annotated[Literal["keep", "drop"], TOKENS] = "keep"
    """With `keep`, every trained turn is trained with its reasoning, or the data is refused. `drop` removes it."""
    train_on: Annotated[Literal["assistant", "last", "all"], SAMPLES] = "assistant"
    """What counts in the loss of a chat: the assistant's turns, the last of them, or every token."""
    pack: Annotated[StrictBool, SAMPLES] = True
    """Whether a sample holds as many whole conversations as fit. If false, it holds one, and padding."""
    isolate_documents: Annotated[StrictBool | None, SAMPLES] = None
    """Whether a sample's documents are hidden from one another, each with positions from 0; by default for chats,
    and not for text or tokens."""
    frames: Annotated[Size, SAMPLES | KERNELS] = 81
    """Frames of the longest clip: one more than a multiple of 4."""
    height: Annotated[Size, SAMPLES | KERNELS] = 480
    """Of a clip, in pixels."""
    width: Annotated[Size, SAMPLES | KERNELS] = 832
    """Of a clip, in pixels."""
    fps: Annotated[Positive, SAMPLES] = 16.0
    """Frames are taken from a file at this rate, whatever its own."""
    min_frames: Annotated[Size | None, TOKENS] = None
    """A clip with fewer frames is counted as too short; by default 5. Still images always count."""
    buckets: Annotated[StrictBool, TOKENS] = True
    """Whether clips keep their aspect ratio, at no more pixels, and short ones their length. If false, all are
    cropped to `height` x `width`, and need all of `frames`."""


@dataclass(frozen=True)
class Train:
    steps: Annotated[Count, LOSS] = 1000
    """Optimizer steps."""
    epochs: Annotated[Positive | None, LOSS] = None
    """Passes over local text, tokens or chats, from which `steps` is derived. Chats get one by default."""
    tokens: Annotated[TokenCount | None, LOSS] = None
    """Tokens to train on, such as `300B`, `1.5T` or `2e9`, from which `steps` is derived. A branch counts its
    parent's too."""
    seq_len: Annotated[Size, SAMPLES | KERNELS] = 2048
    """Tokens per sample."""
    local_batch_size: Annotated[Size, KERNELS] = 1
    """Samples per data-parallel rank in one forward pass; `auto` has the planner pick it."""
    grad_accum: Annotated[Size, WORK] = 1
    """Forward and backward passes per step."""
    global_batch_size: Annotated[Count | None, SAMPLES | WORK | DERIVED] = None
    """Samples per step. Derived unless given, and then fixed for the life of the run."""
    activation_checkpoint: Annotated[
        Literal["auto", "none", "gemms", "projections", "attention", "selective", "full"], KERNELS
    ] = "none"
    """What a block keeps for its backward pass, which recomputes the rest. `auto` keeps as much as there is room
    for; see docs/reference/tuning.md for the others."""
    lighter_layers: Annotated[Natural, KERNELS] = 0
    """How many layers, evenly spread, take the next rung after `activation_checkpoint` in the order `full`,
    `attention`, `projections`, `gemms`, `none`. `auto` sets it."""
    compile: Annotated[StrictBool | None, KERNELS | CALIBRATION] = None
    """Whether blocks go through `torch.compile`; by default on a GPU and not on a CPU."""
    loss: Annotated[Literal["fused", "compiled", "plain"], KERNELS] = "fused"
    """`fused` joins the output layer and the loss in chunks, so a large batch's logits never exist at once."""
    fuse_projections: Annotated[StrictBool | None, KERNELS] = None
    """Whether TorchTitan's query, key and value share one GEMM, and gate and up another. By default in compiled runs
    without FP8, where they would share a scale too, which gives slightly other numbers."""
    keep_gathered: Annotated[StrictBool | None, WORK | PLANNED] = None
    """Whether FSDP keeps each layer whole from its forward pass to its backward pass, and on to the
    step's next pass, so that it is gathered once a step; by default where the planner sees ample memory."""
    defer_reduction: Annotated[Literal["none", "replicas", "all"] | None, WORK | PLANNED] = None
    """Which reductions of gradients wait for the last pass of a step: those between replicas, or FSDP's too, which
    needs room for whole gradients; by default as many as the planner sees ample memory for."""
    even_routing: Annotated[StrictBool, LOSS | KERNELS] = False
    """Forces tokens evenly over the experts. For benchmarks: `data=mock` only."""
    gc_every: Annotated[Count, SPEED] = 50
    """Steps between Python's garbage collections, which all ranks do together."""
    timeout_seconds: Annotated[Count, NOTHING] = 1800
    """How long a step may take before the run fails as hung. Starting gets at least 30 minutes."""


@dataclass(frozen=True)
class Optimizer:
    algorithm: Annotated[Literal["adamw", "muon"], STATE | WORK] = "adamw"
    """`muon` orthogonalises the updates of the blocks' matrices, and leaves the other weights to AdamW."""
    lr: Annotated[Positive, LOSS] = 3e-4
    """The peak learning rate. With `checkpoint.init_from` and unless given, a tenth of the model's; for chats,
    as docs/reference/fine-tuning.md says."""
    beta1: Annotated[BelowOne, LOSS] = 0.9
    """Decay of the gradient's mean."""
    beta2: Annotated[BelowOne, LOSS] = 0.95
    """Decay of its square."""
    eps: Annotated[Positive, LOSS] = 1e-8
    """Added to the denominator."""
    weight_decay: Annotated[NonNegative, LOSS] = 0.1
    """Decoupled weight decay."""
    no_decay: Annotated[Undecayed | tuple[Undecayed, ...], LOSS] = ()
    """What weight decay skips: any of `norms`, `biases` and `embeddings`."""
    momentum: Annotated[BelowOne, LOSS] = 0.95
    """Muon's."""
    state_dtype: Annotated[Literal["float32", "bfloat16"], LOSS | WORK] = "float32"
    """The type that the optimizer's moments are kept in."""
    max_grad_norm: Annotated[Positive, LOSS] = 1.0
    """Gradients are clipped to this norm."""
    warmup_steps: Annotated[Natural | None, LOSS | DERIVED] = None
    """Steps of linear warm-up; by default a tenth of the run, and at most 2000."""
    decay: Annotated[Literal["linear", "cosine", "sqrt", "wsd"], LOSS] = "cosine"
    """Shape of the decay. `wsd` (warmup-stable-decay) holds the peak, and then decays linearly."""
    decay_ratio: Annotated[Fraction | None, LOSS] = None
    """RankGroup of the run, at its end, that decays; by default all after the warm-up, or a tenth for `wsd`."""
    min_lr_factor: Annotated[Fraction, LOSS] = 0.1
    """The rate that the decay ends at, as a share of `lr`."""

    @property
    def undecayed(self) -> tuple[str, ...]:
        return (self.no_decay,) if isinstance(self.no_decay, str) else self.no_decay

    @property
    def decay_shape(self) -> str:
        return "linear" if self.decay == "wsd" else self.decay


@dataclass(frozen=True)
class Health:
    on_spike: Annotated[Literal["warn", "skip", "rollback"], LOSS] = "warn"
    """What follows a spike in the loss or the gradient norm: a warning; the step again, with the next batch; or the
    last checkpoint again, without the batches since."""
    max_recoveries: Annotated[Count, LOSS] = 10
    """Skips and rollbacks in the life of the run. The next spike fails it."""
    sigmas: Annotated[Positive, LOSS] = 6.0
    """How many standard deviations above the recent steps a spike is."""


@dataclass(frozen=True)
class Branch:
    parent: Annotated[Text | None, HELD] = None
    """The run that this one branched from. The `branch` verb sets these keys."""
    step: Annotated[Natural, HELD] = 0
    """The last step that they share."""
    trained: Annotated[int, Field(strict=True, ge=0), HELD] = 0
    """Tokens, or a video model's samples, up to that step."""
    holdout_below: Annotated[Fraction | None, HELD] = None
    """Chats whose hash is above this may have been trained on before the branch, and are never held out."""


@dataclass(frozen=True)
class Eval:
    every: Annotated[Natural, LOSS] = 0
    """Steps between evaluations on held-out data; 0 for none."""
    samples: Annotated[Size, LOSS] = 64
    """Held-out samples per evaluation, or all if there are fewer."""


@dataclass(frozen=True)
class Checkpoint:
    every: Annotated[Natural | None, OUTPUT] = None
    """Steps between saves; 0 for none. By default 500 on real data and none on `data=mock`."""
    on_stop: Annotated[StrictBool | None, OUTPUT] = None
    """Whether a run that is told to stop saves first; by default yes, unless `every` is given as 0."""
    keep: Annotated[Count, OUTPUT] = 2
    """How many of the newest checkpoints are kept, beside the best one and the last before a divergence."""
    keep_every: Annotated[Natural, OUTPUT] = 0
    """Steps between milestones: checkpoints that are saved and never removed. 0 for none."""
    init_from: Annotated[Text | None, STATE] = None
    """Weights to start from: a Hugging Face name or folder, an earlier run's folder, or one of its checkpoints."""
    init_step: Annotated[Count | Literal["best"] | None, STATE | HELD] = None
    """The step of that run, or `best` for the one with the lowest held-out loss; by default its newest. A run records
    the step, and keeps to it."""
    revision: Annotated[Text | None, STATE | HELD] = None
    """The branch, tag or commit of that name on the Hub. A run records the commit, and keeps to it."""

    def is_milestone(self, step: int) -> bool:
        return bool(self.keep_every) and step % self.keep_every == 0


@dataclass(frozen=True)
class Planning:
    enforce: Annotated[StrictBool, NOTHING] = True
    """Whether a run that clearly does not fit in memory is refused."""
    auto_batch: Annotated[StrictBool, LABEL] = False
    """Whether the planner picks the local batch; `train.local_batch_size=auto` sets it."""
    auto_checkpoint: Annotated[StrictBool, NOTHING] = False
    """Whether the planner picked the activation checkpointing, as it then does again for a resume that needs it."""


@dataclass(frozen=True)
class Flow:
    shift: Annotated[Positive, LOSS] = 5.0
    """Moves noise levels towards pure noise, in training and in sampling."""
    sampling: Annotated[Literal["uniform", "logit_normal"], LOSS] = "uniform"
    """How a sample's noise level is drawn, before the shift."""
    logit_mean: Annotated[Real, LOSS] = 0.0
    """Of `logit_normal`."""
    logit_std: Annotated[Positive, LOSS] = 1.0
    """Of `logit_normal`."""
    caption_dropout: Annotated[Fraction, LOSS] = 0.1
    """RankGroup of the samples that get an empty caption, which is what guidance contrasts with."""
    image_share: Annotated[Fraction, LOSS] = 0.5
    """RankGroup of the clips whose first frame is given, for a model that takes images."""


@dataclass(frozen=True)
class Lora:
    rank: Annotated[int, Field(strict=True, ge=0, le=4096), SHAPE] = 0
    """Trains adapters of this rank and nothing else; 0 trains the whole model."""
    alpha: Annotated[Positive | None, STATE] = None
    """The adapters are scaled by `alpha / rank`; by default 1."""
    targets: Annotated[Literal["attention", "all"], STATE | KERNELS] = "all"
    """Which linear layers of each block get an adapter."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


@dataclass(frozen=True)
class Dpo:
    beta: Annotated[Positive, LOSS] = 0.1
    """How strongly DPO holds the model to the weights that it started from."""


@dataclass(frozen=True)
class Generate:
    prompt: Annotated[Text | tuple[Text, ...] | None, FINDINGS] = None
    """A prompt, or a list of them. During training, by default the first captions or questions of the data."""
    prompts: Annotated[Text | None, FINDINGS] = None
    """A text file with a prompt on each line."""
    image: Annotated[Text | None, FINDINGS] = None
    """The first frame, for a model that takes images."""
    negative_prompt: Annotated[str, FINDINGS] = ""
    """What guidance steers away from."""
    steps: Annotated[int, Field(strict=True, ge=1, le=1000), FINDINGS] = 50
    """Denoising steps."""
    guidance: Annotated[NonNegative, FINDINGS] = 5.0
    """Classifier-free guidance; 1 for none."""
    system: Annotated[Text | None, FINDINGS] = None
    """A system turn to put before each prompt of a language model."""
    max_tokens: Annotated[Size, FINDINGS] = 256
    """The longest answer."""
    temperature: Annotated[NonNegative, FINDINGS] = 0.0
    """0 takes the likeliest token. Any other samples, by `seed`."""
    batch_size: Annotated[Size, FINDINGS] = 8
    """Prompts that a rank answers at once."""
    every: Annotated[Natural, FINDINGS] = 0
    """Training steps between sample videos or answers; 0 for none."""
