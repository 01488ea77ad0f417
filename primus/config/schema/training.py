"""How a run trains: the batch, the optimizer, checkpoints, evaluation and generation."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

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
    WORK,
)
from primus.config.schema.ranges import (
    BelowOne,
    Count,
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
class Train:
    steps: Annotated[Count, LOSS] = 1000
    """The length of the run, in optimizer steps."""
    epochs: Annotated[Positive | None, LOSS] = None
    """The length of the run, in passes over local text, tokens or chats. `train.steps` is derived from it. By
    default chats get one epoch."""
    tokens: Annotated[TokenCount | None, LOSS] = None
    """The length of the run, in tokens, such as `300B`, `1.5T` or `2e9`. `train.steps` is derived from it. For a
    branch, it includes the tokens that the parent trained on."""
    seq_len: Annotated[Size, SAMPLES | KERNELS] = 2048
    """The sequence length: the number of tokens in each sample."""
    local_batch_size: Annotated[Size, KERNELS] = 1
    """The number of samples that each data-parallel rank takes in one forward pass. With `auto`, the planner picks
    it."""
    grad_accum: Annotated[Size, WORK] = 1
    """The number of forward and backward passes whose gradients are accumulated for each optimizer step."""
    global_batch_size: Annotated[Count | None, SAMPLES | WORK | DERIVED] = None
    """The number of samples in each optimizer step, over all ranks. By default it is the local batch size times
    `train.grad_accum` times the data parallel degree. It stays fixed for the life of the run."""
    activation_checkpoint: Annotated[CheckpointingPolicy, KERNELS] = "none"
    """The activation checkpointing policy, which saves memory by recomputing activations in the backward pass. From
    least recomputation to most, the policies are `none`, `gemms`, `projections`, `attention` and `full`. `selective`
    is the backend's own policy, and `auto` recomputes as little as memory allows. docs/reference/tuning.md says what
    each keeps."""
    lighter_layers: Annotated[Natural, KERNELS] = 0
    """The number of layers, evenly spread, that use the next lighter policy than `train.activation_checkpoint`, in
    the order `full`, `attention`, `projections`, `gemms`, `none`. `train.activation_checkpoint=auto` sets it."""
    compile: Annotated[StrictBool | None, KERNELS | CALIBRATION] = None
    """Whether the transformer blocks are compiled with `torch.compile`. By default they are on a GPU, and are not on
    a CPU."""
    loss: Annotated[Literal["fused", "compiled", "plain"], KERNELS] = "fused"
    """How the cross-entropy is computed. `fused` computes the output layer and the loss together in chunks, so that
    a whole batch's logits are never in memory. `plain` computes all the logits first, and `compiled` does so with a
    compiled loss."""
    fuse_projections: Annotated[StrictBool | None, KERNELS] = None
    """Whether TorchTitan computes the query, key and value projections in one GEMM, and the gate and up projections
    in another. By default it does in compiled runs without FP8. In FP8 the fused weights share a scale, so it does
    only where the fused block may run, and under `tune=false` only with `precision.delayed` or
    `kernels.fused=triton`."""
    keep_gathered: Annotated[StrictBool | None, WORK | PLANNED] = None
    """Whether FSDP keeps each layer's weights gathered for the whole step, and does not reshard them after each
    forward pass. That takes more memory and gathers them only once. By default it is on if the planner finds ample
    memory. A language model's LoRA then holds its frozen weights whole on each rank, and never gathers them."""
    defer_reduction: Annotated[Literal["none", "replicas", "all"] | None, WORK | PLANNED] = None
    """Which gradient reductions wait for the last pass of gradient accumulation: `none`, the all-reduce between
    replicas (`replicas`), or FSDP's reduce-scatter too (`all`), which needs memory for unsharded gradients. By
    default it is as many as the planner finds ample memory for."""
    even_routing: Annotated[StrictBool, LOSS | KERNELS] = False
    """Whether tokens are forced evenly over the experts, whatever the router says. It is for benchmarks, and needs
    `data=mock`."""
    gc_every: Annotated[Count, SPEED] = 50
    """The number of steps between Python's garbage collections, which all ranks run at the same step."""
    timeout_seconds: Annotated[Count, NOTHING] = 1800
    """How many seconds a step may take before the run fails as hung. Start-up is allowed at least 30 minutes."""


@dataclass(frozen=True)
class Optimizer:
    algorithm: Annotated[Literal["adamw", "muon"], STATE | WORK] = "adamw"
    """The optimizer. `muon` uses Muon for the matrices of the transformer blocks, and AdamW for the other weights."""
    lr: Annotated[Positive, LOSS] = 3e-4
    """The peak learning rate. With `checkpoint.init_from`, the default is a tenth of the model's pretraining rate.
    For chats, docs/reference/fine-tuning.md gives the default."""
    beta1: Annotated[BelowOne, LOSS] = 0.9
    """AdamW's decay rate for the moving average of the gradient."""
    beta2: Annotated[BelowOne, LOSS] = 0.95
    """AdamW's decay rate for the moving average of the squared gradient."""
    eps: Annotated[Positive, LOSS] = 1e-8
    """AdamW's epsilon, which is added to the denominator of the update."""
    weight_decay: Annotated[NonNegative, LOSS] = 0.1
    """The coefficient of decoupled weight decay."""
    no_decay: Annotated[Undecayed | tuple[Undecayed, ...], LOSS] = ()
    """The weights that get no weight decay: any of `norms`, `biases` and `embeddings`."""
    momentum: Annotated[BelowOne, LOSS] = 0.95
    """Muon's momentum."""
    state_dtype: Annotated[Literal["float32", "bfloat16"], LOSS | WORK] = "float32"
    """The data type that the optimizer's moments are stored in."""
    max_grad_norm: Annotated[Positive, LOSS] = 1.0
    """The norm that gradients are clipped to."""
    warmup_steps: Annotated[Natural | None, LOSS | DERIVED] = None
    """The number of steps over which the learning rate rises linearly to its peak. By default it is a tenth of the
    run, and at most 2000."""
    decay: Annotated[Literal["linear", "cosine", "sqrt", "wsd"], LOSS] = "cosine"
    """The shape of the learning rate's decay. `wsd` (warmup-stable-decay) holds the peak rate, and then decays
    linearly."""
    decay_ratio: Annotated[Fraction | None, LOSS] = None
    """The fraction of the run, at its end, over which the learning rate decays. By default it is everything after
    the warm-up, or a tenth for `wsd`."""
    min_lr_factor: Annotated[Fraction, LOSS] = 0.1
    """The learning rate at the end of the decay, as a fraction of `optimizer.lr`."""

    @property
    def undecayed(self) -> tuple[str, ...]:
        return (self.no_decay,) if isinstance(self.no_decay, str) else self.no_decay

    @property
    def decay_shape(self) -> str:
        return "linear" if self.decay == "wsd" else self.decay


@dataclass(frozen=True)
class Health:
    on_spike: Annotated[Literal["warn", "skip", "rollback"], LOSS] = "warn"
    """What to do about a spike in the loss or the gradient norm. `warn` only reports it. `skip` drops the batch, and
    repeats the step with the next one. `rollback` goes back to the last checkpoint, and skips the batches since."""
    max_recoveries: Annotated[Count, LOSS] = 10
    """The most skips and rollbacks in the life of the run. A further spike makes the run fail."""
    sigmas: Annotated[Positive, LOSS] = 6.0
    """The number of standard deviations above the recent steps at which a value counts as a spike."""


@dataclass(frozen=True)
class Branch:
    parent: Annotated[Text | None, HELD] = None
    """The run that this run branched from. The `branch` verb sets this key and the others under `branch`."""
    step: Annotated[Natural, HELD] = 0
    """The parent's step that the branch starts from."""
    trained: Annotated[int, Field(strict=True, ge=0), HELD] = 0
    """The number of tokens, or of a video model's samples, that the parent had trained on by `branch.step`."""
    holdout_below: Annotated[Fraction | None, HELD] = None
    """The limit on which chats a branch may hold out. A chat whose hash is above it may have been trained on before
    the branch, and is never held out."""


@dataclass(frozen=True)
class Eval:
    every: Annotated[Natural, LOSS] = 0
    """The number of steps between evaluations on held-out data, or 0 for no evaluation."""
    samples: Annotated[Size, LOSS] = 64
    """The number of held-out samples in each evaluation. If there are fewer, all are used."""


@dataclass(frozen=True)
class Checkpoint:
    every: Annotated[Natural | None, OUTPUT] = None
    """The number of steps between checkpoints, or 0 for none. By default it is 500 on real data, and 0 on
    `data=mock`."""
    on_stop: Annotated[StrictBool | None, OUTPUT] = None
    """Whether a run that is told to stop saves a checkpoint first. By default it does, unless you set
    `checkpoint.every=0`."""
    keep: Annotated[Count, OUTPUT] = 2
    """The number of newest checkpoints to keep. The best checkpoint, and the last before a divergence, are kept as
    well."""
    keep_every: Annotated[Natural, OUTPUT] = 0
    """The number of steps between milestones, which are checkpoints that are never removed, or 0 for none."""
    init_from: Annotated[Text | None, STATE] = None
    """The weights to start from: a Hugging Face name or folder, an earlier run's folder, or one of its checkpoints."""
    init_step: Annotated[Count | Literal["best"] | None, STATE | HELD] = None
    """The step to start from, if `checkpoint.init_from` is a run: a number, or `best` for the lowest held-out loss.
    By default it is the newest. A run records the step, and keeps using it."""
    revision: Annotated[Text | None, STATE | HELD] = None
    """The branch, tag or commit of `checkpoint.init_from` on the Hugging Face Hub. A run records the commit, and
    keeps using it."""

    def is_milestone(self, step: int) -> bool:
        return bool(self.keep_every) and step % self.keep_every == 0


@dataclass(frozen=True)
class Planning:
    enforce: Annotated[StrictBool, NOTHING] = True
    """Whether a run that clearly does not fit in memory is refused before it starts."""
    timing_budget: Annotated[NonNegative | None, NOTHING] = None
    """The fraction of a tuned run's time that it may spend on timing its best few settings before it starts. By
    default it is 0.01 on a GPU and 0 on a CPU. With 0, a run neither times nor takes an earlier job's settings."""
    auto_batch: Annotated[StrictBool, LABEL] = False
    """Whether the planner picks the local batch size. `train.local_batch_size=auto` sets it."""
    auto_checkpoint: Annotated[StrictBool, NOTHING] = False
    """Whether the planner picked the activation checkpointing policy. If so, it picks again for a resume that needs
    another."""
    untuned: Annotated[dict[str, bool | int | str], NOTHING] = field(default_factory=dict)
    """The keys of `train` that tuning may change, each with the value that it would have under `tune=false`. Primus
    fills it in, for the ranks and for a resume."""


@dataclass(frozen=True)
class Flow:
    shift: Annotated[Positive, LOSS] = 5.0
    """The timestep shift of flow matching. A higher value moves noise levels towards pure noise, in training and in
    sampling."""
    sampling: Annotated[Literal["uniform", "logit_normal"], LOSS] = "uniform"
    """The distribution that a training sample's noise level is drawn from, before `flow.shift` is applied."""
    logit_mean: Annotated[Real, LOSS] = 0.0
    """The mean of the normal distribution behind `flow.sampling=logit_normal`."""
    logit_std: Annotated[Positive, LOSS] = 1.0
    """The standard deviation of the normal distribution behind `flow.sampling=logit_normal`."""
    caption_dropout: Annotated[Fraction, LOSS] = 0.1
    """The fraction of training samples that get an empty caption, which classifier-free guidance relies on."""
    image_share: Annotated[Fraction, LOSS] = 0.5
    """The fraction of training clips that are conditioned on their first frame, for a model that takes images."""


@dataclass(frozen=True)
class Lora:
    rank: Annotated[int, Field(strict=True, ge=0, le=4096), SHAPE] = 0
    """The rank of the LoRA adapters. Above 0, only the adapters are trained. With 0, the whole model is."""
    alpha: Annotated[Positive | None, STATE] = None
    """LoRA's alpha. The adapters are scaled by `alpha / rank`. By default alpha equals the rank, so the scale is 1."""
    targets: Annotated[Literal["attention", "experts", "all"], STATE | KERNELS] = "all"
    """What gets an adapter in each block: the linear layers of `attention`, the routed `experts`, or `all` of its
    linear layers and routed experts."""
    routed_experts: Annotated[StrictBool, STATE | KERNELS | HELD] = True
    """Whether `lora.targets=all` includes the routed experts."""

    @property
    def adapts_experts(self) -> bool:
        """Returns whether any routed experts get adapters."""
        return bool(self.rank) and self.targets != "attention" and self.routed_experts

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


@dataclass(frozen=True)
class Dpo:
    beta: Annotated[Positive, LOSS] = 0.1
    """DPO's beta. A higher value keeps the model closer to the reference, which is the weights that it started from."""


@dataclass(frozen=True)
class Generate:
    prompt: Annotated[Text | tuple[Text, ...] | None, FINDINGS] = None
    """The prompt, or list of prompts, to generate from. During training, the default is the first captions or
    questions of the data."""
    prompts: Annotated[Text | None, FINDINGS] = None
    """A text file of prompts to generate from, one on each line."""
    image: Annotated[Text | None, FINDINGS] = None
    """The image that a generated clip starts from, for a model that takes images."""
    negative_prompt: Annotated[str, FINDINGS] = ""
    """The text that classifier-free guidance steers a video away from."""
    steps: Annotated[int, Field(strict=True, ge=1, le=1000), FINDINGS] = 50
    """The number of denoising steps for each video."""
    guidance: Annotated[NonNegative, FINDINGS] = 5.0
    """The scale of classifier-free guidance, or 1 for no guidance."""
    system: Annotated[Text | None, FINDINGS] = None
    """The system prompt to put before each prompt of a language model."""
    max_tokens: Annotated[Size, FINDINGS] = 256
    """The most tokens that a language model generates for one answer."""
    temperature: Annotated[NonNegative, FINDINGS] = 0.0
    """The sampling temperature. With 0, the likeliest token is taken. Above 0, tokens are sampled, and `seed` makes
    that repeatable."""
    batch_size: Annotated[Size, FINDINGS] = 8
    """The number of prompts that each rank answers at once."""
    every: Annotated[Natural, FINDINGS] = 0
    """The number of training steps between sample videos or answers, or 0 for none."""
