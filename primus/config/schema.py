"""Every key of a run: its type, its range, its default and its meaning.

Every key has a default, so a `config.yaml` saved before the key existed still opens.
"""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

Count = Annotated[int, Field(strict=True, ge=1, le=2**40)]
Natural = Annotated[int, Field(strict=True, ge=0, le=2**40)]
Size = Annotated[int, Field(strict=True, ge=1, le=2**24)]
Degree = Annotated[int, Field(strict=True, ge=1, le=2**16)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(strict=True, ge=0, le=1)]
BelowOne = Annotated[float, Field(strict=True, ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True)
class Experts:
    n_experts: Natural = 0
    """Routed experts per layer; 0 makes the model dense."""
    top_k: Size = 1
    """Experts that each token is sent to."""
    n_shared: Natural = 0
    """Experts that every token passes through."""
    ffn_dim: Size = 128
    """Hidden size of one expert."""
    n_dense_layers: Natural = 0
    """Leading layers that have an ordinary feed-forward network."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """How the router's outputs become scores."""
    normalize: StrictBool = False
    """Whether the chosen experts' scores are scaled to sum to 1."""
    scale: Positive = 1.0
    """Multiplies the scores."""
    n_groups: Size = 1
    """Groups that the experts are divided into."""
    top_groups: Size = 1
    """Groups that one token may use."""
    bias_rate: NonNegative = 1e-3
    """Step size of the routing bias that balances the experts' load; 0 for no bias."""


@dataclass(frozen=True)
class LatentAttention:
    q_rank: Natural = 0
    """Rank of the query projection; 0 for a full one."""
    kv_rank: Size = 512
    """Rank of the key-value projection."""
    nope_head_dim: Size = 128
    """The part of a query or key head without rotary embedding."""
    rope_head_dim: Size = 64
    """The part with it."""
    v_head_dim: Size = 128
    """Size of a value head."""
    yarn_mscale: Positive = 1.0
    """YaRN's attention scale, used past `model.rope_original_len` tokens."""


@dataclass(frozen=True)
class Model:
    name: Text = "llama3_tiny"
    family: Text = "llama3"
    """The architecture: `llama3`, `qwen3` or `deepseek_v3`."""
    dim: Size = 128
    """Width of the residual stream."""
    n_layers: Degree = 4
    """Transformer blocks."""
    n_heads: Size = 4
    """Attention heads."""
    n_kv_heads: Size | None = None
    """Key-value heads; by default one per attention head."""
    head_dim: Size | None = None
    """Size of a head, for Qwen3; by default `dim / n_heads`."""
    ffn_dim: Size = 384
    """Hidden size of a dense feed-forward network."""
    vocab_size: Size = 512
    """Rows of the embedding; at least the tokenizer's size."""
    tie_embeddings: StrictBool = False
    """Whether the output layer shares the embedding's weights."""
    norm_eps: Positive = 1e-5
    """RMSNorm's epsilon."""
    rope_theta: Positive = 10000.0
    """Base of the rotary embedding."""
    rope_scaling: Positive = 1.0
    """Long-context factor (Llama 3.1's scaling, or DeepSeek's YaRN); 1 for none."""
    rope_original_len: Size = 8192
    """The context length that `rope_scaling` extends."""
    moe: Experts = Experts()
    mla: LatentAttention = LatentAttention()

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads

    @property
    def has_latent_attention(self) -> bool:
        return self.family == "deepseek_v3"

    @property
    def n_moe_layers(self) -> int:
        return max(0, self.n_layers - self.moe.n_dense_layers) if self.moe.n_experts else 0


@dataclass(frozen=True)
class Hardware:
    name: Text = "cpu"
    device: Literal["cpu", "gpu"] = "gpu"
    """`cpu` makes each "GPU" a process."""
    vendor: Literal["amd", "nvidia"] | None = None
    """Whose GPU it is."""
    product: Text | None = None
    """A regular expression that finds it in the name that the driver reports."""
    arch: Text | None = None
    """As `rocminfo` gives it (`gfx942`), or the compute capability (`sm90`)."""
    gpus: Degree = 8
    """GPUs in a usual node: the default of `gpus_per_node` for a machine other than this one."""
    memory_gib: Positive | None = None
    """Usable memory of one GPU."""
    bf16_tflops: Positive | None = None
    """Peak dense BF16 TFLOP/s, the base of MFU."""
    fp8_tflops: Positive | None = None
    """Peak dense FP8 TFLOP/s."""
    memory_tb_s: Positive | None = None
    """Memory bandwidth."""
    link_gb_s: Positive | None = None
    """One GPU's one-way bandwidth to the others in its node."""
    link_mesh: StrictBool = False
    """Whether each pair of GPUs has a link of its own, so that a part of a node has a part of the bandwidth."""
    network_gb_s: Positive = 50.0
    """One GPU's one-way bandwidth to other nodes; by default a 400 Gb/s adapter for each."""
    precisions: tuple[Text, ...] = ("fp32", "bf16")
    """The options of `precision` that it can run."""
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    """Variables for the ranks, unless the shell or `env` sets them."""


@dataclass(frozen=True)
class Precision:
    name: Text = "fp32"
    dtype: Literal["float32", "bfloat16"] | None = None
    """The type that layers compute in; by default `bfloat16` on a GPU and `float32` on a CPU."""
    scaling: Literal["tensorwise", "rowwise", "mx"] | None = None
    """How linear layers are scaled to FP8; null for no FP8."""
    all_gather: StrictBool = False
    """Whether FSDP gathers weights in FP8 (tensorwise only)."""
    experts: StrictBool = True
    """Whether routed experts use FP8 too, where a kernel exists."""


@dataclass(frozen=True)
class Parallelism:
    name: Text = "fsdp"
    dp_shard: Degree | Literal[-1] = -1
    """FSDP degree; -1 takes the ranks that are left."""
    dp_replicate: Degree | Literal[-1] = 1
    """Replicas; -1 takes the ranks that are left, or one per node beside `dp_shard=-1`."""
    tp: Degree = 1
    """Tensor parallel degree."""
    pp: Degree = 1
    """Pipeline stages."""
    cp: Degree = 1
    """Context parallel degree (GPUs only)."""
    ep: Degree | Literal[-1] = 1
    """Expert parallel degree, taken out of the sharding ranks; -1 is the most that fits in a node."""

    @property
    def dp(self) -> int:
        """How many different batches the ranks work on."""
        return self.dp_shard * self.dp_replicate


@dataclass(frozen=True)
class Backend:
    name: Text = "torchtitan"
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The backend's native options, by dotted path."""


@dataclass(frozen=True)
class Data:
    name: Text = "mock"
    kind: Literal["mock", "text", "hub"] = "mock"
    """Where samples come from."""
    path: Text | tuple[Text, ...] | None = None
    """A file, folder or glob, or a list of them; for `data=hub`, the dataset's name."""
    weights: tuple[Positive, ...] | None = None
    """Each path's share of the samples; by default its share of the tokens."""
    field: Text | None = None
    """The column that holds the text; found by itself where that is unambiguous."""
    tokenizer: Text = "bytes"
    """`bytes` (built in), or a Hugging Face name or folder."""
    shuffle: StrictBool = True
    """Whether samples come in a seeded random order, new for each epoch."""
    holdout: BelowOne | None = None
    """Share of local text kept for evaluation; by default 0.01 if `eval.every` is set, else 0."""
    eval_path: Text | None = None
    """Local text to evaluate on, in place of `holdout`."""
    cache_dir: Text | None = None
    """Where tokenised text is kept; by default `primus/tokens` in the user's cache folder."""
    subset: Text | None = None
    """The hub dataset's configuration."""
    split: Text = "train"
    """The hub dataset's split to train on."""
    eval_split: Text = "validation"
    """The hub dataset's split to evaluate on."""


@dataclass(frozen=True)
class Train:
    steps: Count = 1000
    """Optimizer steps."""
    seq_len: Size = 2048
    """Tokens per sample."""
    local_batch_size: Size = 1
    """Samples per data-parallel rank in one forward pass; `auto` has the planner pick it."""
    grad_accum: Size = 1
    """Forward and backward passes per step."""
    global_batch_size: Count | None = None
    """Samples per step. Derived unless given, and then fixed for the life of the run."""
    activation_checkpoint: Literal["none", "selective", "full"] = "none"
    """What the backward pass recomputes."""
    compile: StrictBool | None = None
    """Whether blocks go through `torch.compile`; by default on a GPU and not on a CPU."""
    loss: Literal["fused", "compiled", "plain"] = "fused"
    """`fused` joins the output layer and the loss in chunks, so the full logits never exist."""
    even_routing: StrictBool = False
    """Forces tokens evenly over the experts. For benchmarks: `data=mock` only."""
    gc_every: Count = 50
    """Steps between Python's garbage collections, which all ranks do together."""
    timeout_seconds: Count = 1800
    """How long a step may take before the run fails as hung. Starting gets at least 30 minutes."""


@dataclass(frozen=True)
class Optimizer:
    lr: Positive = 3e-4
    """AdamW's peak learning rate. With `checkpoint.init_from`, a tenth of the model's unless given."""
    beta1: BelowOne = 0.9
    """Decay of the gradient's mean."""
    beta2: BelowOne = 0.95
    """Decay of its square."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    warmup_steps: Natural | None = None
    """Steps of linear warm-up; by default a tenth of the run, and at most 2000."""
    decay: Literal["linear", "cosine", "sqrt"] = "cosine"
    """Shape of the decay."""
    decay_ratio: Fraction | None = None
    """Share of the run, at its end, that decays; by default all after the warm-up."""
    min_lr_factor: Fraction = 0.1
    """The rate that the decay ends at, as a share of `lr`."""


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
    init_from: Text | None = None
    """Weights to start from: a Hugging Face name or folder, or an earlier run's folder."""


@dataclass(frozen=True)
class Planning:
    enforce: StrictBool = True
    """Whether a run that clearly does not fit in memory is refused."""
    auto_batch: StrictBool = False
    """Whether the planner picks the local batch; `train.local_batch_size=auto` sets it."""


@dataclass(frozen=True)
class Run:
    name: Text | None = None
    """A label; by default the model, hardware and precision."""
    dir: Text | None = None
    """The run's folder; by default a new one under `outputs/`."""


@dataclass(frozen=True)
class Wandb:
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Whether config and metrics go to Weights & Biases."""
    project: Text = "primus"
    """The W&B project."""
    entity: Text | None = None
    """The W&B team or user."""
    group: Text | None = None
    """The W&B group."""


@dataclass(frozen=True)
class Launcher:
    name: Text = "local"
    wait: StrictBool = False
    """Whether the command follows a Slurm job to its end, or returns once it is submitted."""
    partition: Text | None = None
    """sbatch's `--partition`."""
    account: Text | None = None
    """sbatch's `--account`."""
    qos: Text | None = None
    """sbatch's `--qos`."""
    reservation: Text | None = None
    """sbatch's `--reservation`."""
    time: Text | None = None
    """The time limit, in any of Slurm's spellings; by default the partition's."""
    mem: Text | None = None
    """Memory per node, such as `512G`."""
    cpus_per_task: Degree | None = None
    """CPUs for each rank."""
    constraint: Text | None = None
    """Features that the nodes must have."""
    nodelist: Text | None = None
    """Nodes to use."""
    exclude: Text | None = None
    """Nodes to avoid."""
    setup: Text | tuple[Text, ...] = ()
    """Shell lines that run before the ranks start, such as `module load rocm`."""
    sbatch: dict[str, str] = dataclasses.field(default_factory=dict)
    """Any other sbatch option, by its long name; `true` for one that takes no value."""
    srun: dict[str, str] = dataclasses.field(default_factory=dict)
    """Any other srun option, likewise."""
    python: Text | None = None
    """The interpreter on the nodes; by default the one that submits."""
    signal_seconds: Annotated[int, Field(strict=True, ge=1, le=65535)] = 300
    """How long before the time limit the ranks save; at most half of the limit is used."""
    max_requeues: Natural = 10
    """How often a job is requeued after a time limit, preemption or a dead node."""
    parallel: Count = 8
    """How many runs of one of a sweep's job arrays may run at once."""
    use_allocation: StrictBool = True
    """Whether a command given inside a Slurm allocation runs there, in place of submitting."""

    @property
    def setup_lines(self) -> tuple[str, ...]:
        return (self.setup,) if isinstance(self.setup, str) else self.setup


@dataclass(frozen=True)
class RunConfig:
    """A whole run. `primus.plan.settle` fills in whatever is derived."""

    task: Literal["train", "plan", "preprocess"] = "train"
    nodes: Degree = 1
    """Machines in the job."""
    gpus_per_node: Annotated[int, Field(strict=True, ge=1, le=256)] | None = None
    """Ranks per machine; by default every GPU, or one process on `hw=cpu`."""
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32)] = 0
    """Decides the initial weights and the order of the data."""
    dry_run: StrictBool = False
    """Shows the layout, the environment and the commands; writes and starts nothing."""
    rehearse: StrictBool = False
    """Runs the command in miniature on this machine's CPU, with a save and a reload."""
    format: Literal["text", "json"] = "text"
    """With `json`, stdout is one JSON document and everything else goes to stderr."""
    recipe: Text | None = None
    """The tuned recipe that was applied. `recipe=none` turns it off."""
    run: Run = Run()
    model: Model = Model()
    hw: Hardware = dataclasses.field(default_factory=Hardware)
    precision: Precision = Precision()
    parallelism: Parallelism = Parallelism()
    backend: Backend = dataclasses.field(default_factory=Backend)
    data: Data = Data()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    plan: Planning = Planning()
    wandb: Wandb = Wandb()
    launcher: Launcher = dataclasses.field(default_factory=Launcher)
    env: dict[str, str] = dataclasses.field(default_factory=dict)
    """Variables for the ranks. They beat the shell's, which beat the hardware's."""

    @property
    def world_size(self) -> int:
        return self.nodes * (self.gpus_per_node or 1)

    @property
    def global_batch_size(self) -> int:
        return self.train.local_batch_size * self.train.grad_accum * self.parallelism.dp

    @property
    def on_cpu(self) -> bool:
        return self.hw.device == "cpu"
