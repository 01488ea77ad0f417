"""What is trained on, and how."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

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

Undecayed = Literal["norms", "biases", "embeddings"]


@dataclass(frozen=True)
class Data:
    name: Text = "mock"
    kind: Text = "mock"
    """Where samples come from: `mock`, `text`, `tokens`, `hub`, `chat`, `preference`, `video`, or a plug-in's."""
    path: Text | tuple[Text, ...] | None = None
    """A file, folder or glob, or a list of them; for `data=hub`, and also for chats, a dataset's name; for
    `data=video`, a manifest or a folder."""
    weights: tuple[Positive, ...] | None = None
    """Each path's share of the samples; by default its share of the tokens."""
    field: Text | None = None
    """The column that holds the text, ids, messages or caption; found by itself where that is unambiguous."""
    tokenizer: Text = "bytes"
    """`bytes` (built in), or a Hugging Face name or folder."""
    tokenizer_revision: Text | None = None
    """The branch, tag or commit of a tokenizer on the Hub. A run records the commit, and keeps to it."""
    shuffle: StrictBool = True
    """Whether samples come in a seeded random order, new for each epoch."""
    holdout: BelowOne | None = None
    """Share of local text, chats or clips kept for evaluation; by default 0.01 if `eval.every` is set, else 0."""
    eval_path: Text | None = None
    """Local text, chats or clips to evaluate on, in place of `holdout`."""
    cache_dir: Text | None = None
    """Where tokens or latents are kept; by default under `primus` in the user's cache folder."""
    workers: Degree | None = None
    """Cores that tokenise text on each node; by default all that the process may use."""
    reader_version: Literal[1, 2, 3] = 3
    """The rules by which files become samples. A run keeps those that it began with."""
    revision: Text | None = None
    """The branch, tag or commit of the hub dataset. A run records the commit, and keeps to it."""
    subset: Text | None = None
    """The hub dataset's configuration."""
    split: Text = "train"
    """The hub dataset's split to train on."""
    eval_split: Text = "validation"
    """The hub dataset's split to evaluate on."""
    chat_template: Text | None = None
    """What renders a conversation: `chatml`, `plain`, `raw`, a Jinja file, or the name or folder of a model that has
    one. By default the tokenizer's own."""
    template_date: Text = "2025-01-01"
    """Today's date, for a chat template that asks for it. It is fixed so that a run's tokens are."""
    template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Variables for the chat template, such as `enable_thinking`. A record's `chat_template_kwargs` beat them."""
    reasoning: Literal["keep", "drop"] = "keep"
    """With `keep`, every trained turn is trained with its reasoning, or the data is refused. `drop` removes it."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """What counts in the loss of a chat: the assistant's turns, the last of them, or every token."""
    pack: StrictBool = True
    """Whether a sample holds as many whole conversations as fit. If false, it holds one, and padding."""
    isolate_documents: StrictBool | None = None
    """Whether a sample's documents are hidden from one another, each with positions from 0; by default for chats,
    and not for text or tokens."""
    frames: Size = 81
    """Frames of the longest clip: one more than a multiple of 4."""
    height: Size = 480
    """Of a clip, in pixels."""
    width: Size = 832
    """Of a clip, in pixels."""
    fps: Positive = 16.0
    """Frames are taken from a file at this rate, whatever its own."""
    min_frames: Size | None = None
    """A clip with fewer frames is counted as too short; by default 5. Still images always count."""
    buckets: StrictBool = True
    """Whether clips keep their aspect ratio, at no more pixels, and short ones their length. If false, all are
    cropped to `height` x `width`, and need all of `frames`."""


@dataclass(frozen=True)
class Train:
    steps: Count = 1000
    """Optimizer steps."""
    epochs: Positive | None = None
    """Passes over local text, tokens or chats, from which `steps` is derived. Chats get one by default."""
    tokens: TokenCount | None = None
    """Tokens to train on, such as `300B`, `1.5T` or `2e9`, from which `steps` is derived. A branch counts its
    parent's too."""
    seq_len: Size = 2048
    """Tokens per sample."""
    local_batch_size: Size = 1
    """Samples per data-parallel rank in one forward pass; `auto` has the planner pick it."""
    grad_accum: Size = 1
    """Forward and backward passes per step."""
    global_batch_size: Count | None = None
    """Samples per step. Derived unless given, and then fixed for the life of the run."""
    activation_checkpoint: Literal["auto", "none", "gemms", "projections", "attention", "selective", "full"] = "none"
    """What a block keeps for its backward pass, which recomputes the rest. `auto` keeps as much as there is room
    for; see docs/tuning.md for the others."""
    lighter_layers: Natural = 0
    """How many layers, evenly spread, take the next rung after `activation_checkpoint` in the order `full`,
    `attention`, `projections`, `gemms`, `none`. `auto` sets it."""
    compile: StrictBool | None = None
    """Whether blocks go through `torch.compile`; by default on a GPU and not on a CPU."""
    loss: Literal["fused", "compiled", "plain"] = "fused"
    """`fused` joins the output layer and the loss in chunks, so a large batch's logits never exist at once."""
    fuse_projections: StrictBool | None = None
    """Whether TorchTitan's query, key and value share one GEMM, and gate and up another. By default in compiled runs
    without FP8, where they would share a scale too, which gives slightly other numbers."""
    keep_gathered: StrictBool | None = None
    """Whether FSDP keeps each layer whole from its forward pass to its backward pass, and on to the
    step's next pass, so that it is gathered once a step; by default where the planner sees ample memory."""
    defer_reduction: Literal["none", "replicas", "all"] | None = None
    """Which reductions of gradients wait for the last pass of a step: those between replicas, or FSDP's too, which
    needs room for whole gradients; by default as many as the planner sees ample memory for."""
    even_routing: StrictBool = False
    """Forces tokens evenly over the experts. For benchmarks: `data=mock` only."""
    gc_every: Count = 50
    """Steps between Python's garbage collections, which all ranks do together."""
    timeout_seconds: Count = 1800
    """How long a step may take before the run fails as hung. Starting gets at least 30 minutes."""


@dataclass(frozen=True)
class Optimizer:
    algorithm: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of the blocks' matrices, and leaves the other weights to AdamW."""
    lr: Positive = 3e-4
    """The peak learning rate. With `checkpoint.init_from` and unless given, a tenth of the model's; for chats,
    as docs/fine-tuning.md says."""
    beta1: BelowOne = 0.9
    """Decay of the gradient's mean."""
    beta2: BelowOne = 0.95
    """Decay of its square."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay."""
    no_decay: Undecayed | tuple[Undecayed, ...] = ()
    """What weight decay skips: any of `norms`, `biases` and `embeddings`."""
    momentum: BelowOne = 0.95
    """Muon's."""
    state_dtype: Literal["float32", "bfloat16"] = "float32"
    """The type that the optimizer's moments are kept in."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    warmup_steps: Natural | None = None
    """Steps of linear warm-up; by default a tenth of the run, and at most 2000."""
    decay: Literal["linear", "cosine", "sqrt", "wsd"] = "cosine"
    """Shape of the decay. `wsd` (warmup-stable-decay) holds the peak, and then decays linearly."""
    decay_ratio: Fraction | None = None
    """Share of the run, at its end, that decays; by default all after the warm-up, or a tenth for `wsd`."""
    min_lr_factor: Fraction = 0.1
    """The rate that the decay ends at, as a share of `lr`."""

    @property
    def undecayed(self) -> tuple[str, ...]:
        return (self.no_decay,) if isinstance(self.no_decay, str) else self.no_decay

    @property
    def decay_shape(self) -> str:
        return "linear" if self.decay == "wsd" else self.decay


@dataclass(frozen=True)
class Health:
    on_spike: Literal["warn", "skip", "rollback"] = "warn"
    """What follows a spike in the loss or the gradient norm: a warning; the step again, with the next batch; or the
    last checkpoint again, without the batches since."""
    max_recoveries: Count = 10
    """Skips and rollbacks in the life of the run. The next spike fails it."""
    sigmas: Positive = 6.0
    """How many standard deviations above the recent steps a spike is."""


@dataclass(frozen=True)
class Branch:
    parent: Text | None = None
    """The run that this one branched from. The `branch` verb sets these keys."""
    step: Natural = 0
    """The last step that they share."""
    trained: Annotated[int, Field(strict=True, ge=0)] = 0
    """Tokens, or a video model's samples, up to that step."""


@dataclass(frozen=True)
class Eval:
    every: Natural = 0
    """Steps between evaluations on held-out data; 0 for none."""
    samples: Size = 64
    """Held-out samples per evaluation, or all if there are fewer."""


@dataclass(frozen=True)
class Checkpoint:
    every: Natural | None = None
    """Steps between saves; 0 for none. By default 500 on real data and none on `data=mock`."""
    on_stop: StrictBool | None = None
    """Whether a run that is told to stop saves first; by default yes, unless `every` is given as 0."""
    keep: Count = 2
    """How many of the newest checkpoints are kept."""
    keep_every: Natural = 0
    """Steps between milestones: checkpoints that are saved and never removed. 0 for none."""
    init_from: Text | None = None
    """Weights to start from: a Hugging Face name or folder, or an earlier run's folder."""
    revision: Text | None = None
    """The branch, tag or commit of that name on the Hub. A run records the commit, and keeps to it."""

    def is_milestone(self, step: int) -> bool:
        return bool(self.keep_every) and step % self.keep_every == 0


@dataclass(frozen=True)
class Planning:
    enforce: StrictBool = True
    """Whether a run that clearly does not fit in memory is refused."""
    auto_batch: StrictBool = False
    """Whether the planner picks the local batch; `train.local_batch_size=auto` sets it."""
    auto_checkpoint: StrictBool = False
    """Whether the planner picked the activation checkpointing, as it then does again for a resume that needs it."""


@dataclass(frozen=True)
class Flow:
    shift: Positive = 5.0
    """Moves noise levels towards pure noise, in training and in sampling."""
    sampling: Literal["uniform", "logit_normal"] = "uniform"
    """How a sample's noise level is drawn, before the shift."""
    logit_mean: Real = 0.0
    """Of `logit_normal`."""
    logit_std: Positive = 1.0
    """Of `logit_normal`."""
    caption_dropout: Fraction = 0.1
    """Share of the samples that get an empty caption, which is what guidance contrasts with."""
    image_share: Fraction = 0.5
    """Share of the clips whose first frame is given, for a model that takes images."""


@dataclass(frozen=True)
class Lora:
    rank: Annotated[int, Field(strict=True, ge=0, le=4096)] = 0
    """Trains adapters of this rank and nothing else; 0 trains the whole model."""
    alpha: Positive | None = None
    """The adapters are scaled by `alpha / rank`; by default 1."""
    targets: Literal["attention", "all"] = "all"
    """Which linear layers of each block get an adapter."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


@dataclass(frozen=True)
class Dpo:
    beta: Positive = 0.1
    """How strongly DPO holds the model to the weights that it started from."""


@dataclass(frozen=True)
class Generate:
    prompt: Text | tuple[Text, ...] | None = None
    """A prompt, or a list of them. During training, by default the first captions or questions of the data."""
    prompts: Text | None = None
    """A text file with a prompt on each line."""
    image: Text | None = None
    """The first frame, for a model that takes images."""
    negative_prompt: str = ""
    """What guidance steers away from."""
    steps: Annotated[int, Field(strict=True, ge=1, le=1000)] = 50
    """Denoising steps."""
    guidance: NonNegative = 5.0
    """Classifier-free guidance; 1 for none."""
    system: Text | None = None
    """A system turn to put before each prompt of a language model."""
    max_tokens: Size = 256
    """The longest answer."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token. Any other samples, by `seed`."""
    batch_size: Size = 8
    """Prompts that a rank answers at once."""
    every: Natural = 0
    """Training steps between sample videos or answers; 0 for none."""
