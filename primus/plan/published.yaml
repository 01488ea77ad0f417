# Published TorchTitan runs: tokens/s per GPU and peak reserved GiB. `with` holds the overrides that compose a run.
#
# No source states its train.loss, which is inferred from TorchTitan's default at the time. Where a source leaves out the
# sequence length or the kind of checkpointing, it is that of the repository's config. The pipelines have one
# microbatch per stage, the default then. Meta's H100s have 95 GiB of slower memory, and a limit of 500 W.
parameters:
  llama3_8b: 8030261248
  llama3_70b: 70553706496
  llama3_405b: 405853388800
  deepseek_v3_16b: 15706484224
  qwen3_32b: 32762123264
  qwen3_30b_a3b: 30532122624
  wan2.1_t2v_14b: 14288491584
  wan2.2_ti2v_5b: 4999787712
  wan2.2_t2v_a14b: 28576983168
unless stated: >-
  backend=torchtitan recipe=none model=llama3_8b hw=h100 hw.memory_gib=95 hw.memory_tb_s=2.4 nodes=1 gpus_per_node=8
  precision=bf16 precision.all_gather=false parallelism.dp_replicate=1 parallelism.tp=1 parallelism.pp=1
  parallelism.cp=1 parallelism.ep=1 train.seq_len=8192 train.local_batch_size=1 train.grad_accum=1
  train.activation_checkpoint=selective train.compile=true train.loss=plain train.keep_gathered=false
sources:
  - source: pytorch/ao@36027d82 docs/source/workflows/training.md
    with: hw=mi300x hw.memory_gib=192 hw.memory_tb_s=5.3 train.loss=compiled kernels.attention=sdpa
    runs:
      - with: ""
        tokens_s: 5376.5
        gib: 39.09
      - with: precision=fp8 precision.all_gather=true
        tokens_s: 6166
        gib: 39.07
      - with: precision=fp8_rowwise
        tokens_s: 6100
        gib: 39.32
        differs: the weights' gradients stay in BF16
      - with: precision=fp8_rowwise
        tokens_s: 5891
        gib: 39.32
  - source: pytorch/ao@36027d82 docs/source/workflows/training.md
    with: hw.memory_gib=79.6 hw.memory_tb_s=3.35
    runs:
      - with: ""
        tokens_s: 6150
        gib: 47.65
      - with: precision=fp8 precision.all_gather=true
        tokens_s: 7689.5
        gib: 47.77
      - with: precision=fp8_rowwise
        tokens_s: 6768
        gib: 47.79
  - source: pytorch/torchtitan benchmarks/llama3_h100_202412_torchtitan.md
    with: ""
    runs:
      - with: train.local_batch_size=2
        tokens_s: 6667
        gib: 77.0
      - with: precision=fp8 precision.all_gather=true train.local_batch_size=2
        tokens_s: 8532
        gib: 76.8
      - with: nodes=16 train.local_batch_size=2 train.compile=false
        tokens_s: 5605
        gib: 67.0
      - with: nodes=16 precision=fp8 precision.all_gather=true train.local_batch_size=2
        tokens_s: 8380
        gib: 61.8
      - with: precision=fp8 precision.all_gather=true train.seq_len=32768 train.activation_checkpoint=full
        tokens_s: 3890
        gib: 83.9
      - with: >-
          precision=fp8 precision.all_gather=true parallelism.cp=4 kernels.context=ring train.seq_len=131072
          train.activation_checkpoint=full
        tokens_s: 1071
        gib: 84.0
      - with: >-
          precision=fp8 precision.all_gather=true parallelism.cp=8 kernels.context=ring train.seq_len=262144
          train.activation_checkpoint=full
        tokens_s: 548
        gib: 84.5
  - source: pytorch/torchtitan benchmarks/llama3_h100_202412_torchtitan.md
    with: >-
      model=llama3_70b nodes=32 precision=fp8 precision.all_gather=true parallelism.tp=8 train.local_batch_size=16
      train.activation_checkpoint=full +backend.overrides.parallelism.enable_async_tensor_parallel=true
    runs:
      - with: ""
        tokens_s: 876
        gib: 67.6
  - source: pytorch/torchtitan benchmarks/llama3_h100_202412_torchtitan.md
    with: >-
      model=llama3_405b nodes=64 precision=fp8 precision.all_gather=true parallelism.tp=8 parallelism.pp=8
      train.activation_checkpoint=full +backend.overrides.parallelism.enable_async_tensor_parallel=true
    runs:
      - with: train.local_batch_size=32 +backend.overrides.parallelism.pipeline_parallel_microbatch_size=4
        tokens_s: 100
        gib: 82.5
      - with: >-
          train.local_batch_size=32 +backend.overrides.parallelism.pipeline_parallel_schedule=Interleaved1F1B
          +backend.overrides.parallelism.pipeline_parallel_microbatch_size=4
        tokens_s: 128
        gib: 72.7
      - with: train.seq_len=32768 train.local_batch_size=8
        tokens_s: 76
        gib: 75.3
      - with: parallelism.cp=2 kernels.context=ring train.seq_len=65536 train.local_batch_size=8
        tokens_s: 47
        gib: 75.9
      - with: parallelism.cp=4 kernels.context=ring train.seq_len=131072 train.local_batch_size=8
        tokens_s: 31
        gib: 77.1
      - with: parallelism.cp=8 kernels.context=ring train.seq_len=262144 train.local_batch_size=8
        tokens_s: 16
        gib: 84.9
  - source: pytorch/torchtitan benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md
    with: >-
      model=llama3_70b nodes=32 parallelism.tp=8 train.local_batch_size=16 train.activation_checkpoint=full
      train.loss=compiled
    runs:
      - with: ""
        tokens_s: 597.3
      - with: +backend.overrides.parallelism.enable_async_tensor_parallel=true
        tokens_s: 652.4
      - with: precision=fp8
        tokens_s: 809.8
      - with: precision=fp8 +backend.overrides.parallelism.enable_async_tensor_parallel=true
        tokens_s: 942.4
      - with: precision=fp8_rowwise
        tokens_s: 599.6
      - with: precision=fp8_rowwise +backend.overrides.parallelism.enable_async_tensor_parallel=true
        tokens_s: 624.8
  - source: pytorch/torchtitan benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md
    with: nodes=8 parallelism.tp=8 train.local_batch_size=12 train.loss=compiled
    runs:
      - with: ""
        tokens_s: 4378
      - with: +backend.overrides.parallelism.enable_async_tensor_parallel=true
        tokens_s: 4809.4
      - with: precision=fp8
        tokens_s: 5078.1
      - with: precision=fp8 +backend.overrides.parallelism.enable_async_tensor_parallel=true
        tokens_s: 5570.1
      - with: precision=fp8_rowwise
        tokens_s: 3708.5
      - with: precision=fp8_rowwise +backend.overrides.parallelism.enable_async_tensor_parallel=true
        tokens_s: 3914.9
  - source: pytorch/torchtitan benchmarks/llama3-8b_h200_202506_trainy-whitefiber.md
    with: >-
      hw=h200 hw.memory_gib=140.4 hw.memory_tb_s=4.8 nodes=4 precision=fp8 precision.all_gather=true
      train.local_batch_size=2 train.loss=compiled
    runs:
      - with: ""
        tokens_s: 10938
        gib: 47.96
  - source: https://github.com/pytorch/torchtitan/pull/1287
    with: train.compile=false
    runs:
      - with: ""
        tokens_s: 5824
        gib: 49.66
  - source: https://github.com/pytorch/torchtitan/pull/822
    with: train.compile=false
    runs:
      - with: ""
        tokens_s: 5605
        gib: 49.59
      - with: +backend.overrides.parallelism.fsdp_reshard_after_forward=always
        tokens_s: 5593
        gib: 49.41
      - with: +backend.overrides.parallelism.fsdp_reshard_after_forward=never
        tokens_s: 5763
        gib: 62.18
  - source: https://github.com/pytorch/torchtitan/pull/808
    with: ""
    runs:
      - with: ""
        tokens_s: 5760
        gib: 47.65
      - with: precision=fp8 precision.all_gather=true
        tokens_s: 7186
        gib: 47.32
  - source: https://github.com/pytorch/torchtitan/pull/812
    with: precision=fp8
    runs:
      - with: train.compile=false
        tokens_s: 3985
        gib: 81.77
      - with: ""
        tokens_s: 7448
        gib: 47.77
  - source: https://github.com/pytorch/torchtitan/pull/1884
    with: gpus_per_node=4 parallelism.cp=2 kernels.context=ring train.activation_checkpoint=full train.compile=false
    runs:
      - with: ""
        tokens_s: 5615
        gib: 44.84
        differs: flex attention
  - source: https://github.com/pytorch/torchtitan/pull/1610
    with: >-
      model=deepseek_v3_16b parallelism.ep=8 train.seq_len=4096 train.local_batch_size=8 train.compile=false
      train.loss=compiled
    runs:
      - with: ""
        tokens_s: 8667
        gib: 78.14
        differs: flex attention
  - source: https://github.com/pytorch/torchtitan/pull/1513
    with: >-
      model=deepseek_v3_16b parallelism.cp=2 kernels.context=ring train.seq_len=4096 train.local_batch_size=8
      train.activation_checkpoint=full train.compile=false model.vocab_size=129280
    runs:
      - with: ""
        tokens_s: 6037
        gib: 71.08
  - source: https://github.com/pytorch/torchtitan/pull/1690
    with: model=qwen3_32b train.seq_len=4096 train.activation_checkpoint=full
    runs:
      - with: train.local_batch_size=2 train.loss=compiled
        tokens_s: 1874
        gib: 81.85
      - with: nodes=4 parallelism.tp=8 train.local_batch_size=16 train.compile=false
        tokens_s: 876
        gib: 43.45
      - with: nodes=4 parallelism.tp=8 train.local_batch_size=32 train.compile=false
        tokens_s: 883
        gib: 70.79
      - with: nodes=4 parallelism.tp=8 train.local_batch_size=64 train.compile=false
        out_of_memory: true

# AMD's runs in its own image, with AITER's attention. The sources state the model, the GPU and a few more settings; the
# rest are inferred from AMD's config for that run, in AMD-AGI/Primus at the time. The planner is fitted to these too.
# `train.loss=compiled` stands for Transformer Engine's fused cross-entropy. AMD's Megatron scales FP8 from earlier
# steps by default, and under FSDP reduces its gradients in BF16.
#
# Left out: 13,000 tokens/s in pull request 935 and 1,026 in 884, which are faults that those mend; pull request 1022's
# four figures within 7% of its baseline, which are the same run in later images; pull request 1128, which does not say
# which of two models it timed; and the FP8 twin of the 1,135 below, whose source prints one figure for both.
unless inferred: >-
  recipe=none nodes=1 gpus_per_node=8 precision=bf16 parallelism.tp=1 parallelism.pp=1 parallelism.cp=1
  train.seq_len=8192 train.grad_accum=1 train.activation_checkpoint=none train.loss=compiled train.keep_gathered=false
inferred:
  - source: AMD-AGI/Primus@fd1eeab docs_deprecated/tech_blogs/projection/projection.md
    # The commands for eight nodes are in docs/02-user-guide/megatron-lm-training.md.
    with: backend=megatron hw=mi325x train.loss=plain
    runs:
      - with: >-
          model=llama3_8b precision=fp8_delayed train.local_batch_size=2 train.grad_accum=8
          +backend.overrides.use_torch_fsdp2=false
        tokens_s: 16224
      - with: >-
          model=llama3_8b nodes=8 precision=fp8_delayed train.local_batch_size=2 train.grad_accum=8
          +backend.overrides.use_torch_fsdp2=false
        tokens_s: 16186
      - with: >-
          model=llama3_70b nodes=8 precision=fp8_delayed precision.reduce_dtype=bfloat16
          train.local_batch_size=4 train.activation_checkpoint=full
        tokens_s: 1726
      - with: >-
          model=llama3_70b nodes=8 precision.reduce_dtype=bfloat16 train.local_batch_size=1 train.grad_accum=4
          train.activation_checkpoint=full +backend.overrides.recompute_num_layers=12
        tokens_s: 1174
      - with: >-
          model=llama3_70b precision.reduce_dtype=bfloat16 train.local_batch_size=3 train.activation_checkpoint=full
        tokens_s: 1135
        differs: the source prints the same figure for FP8, and only the batch of its run on eight nodes
  - source: AMD-AGI/Primus tools/installation/README.md, for v26.8
    with: backend=megatron hw=mi325x model=llama3_8b +backend.overrides.use_torch_fsdp2=false
    runs:
      - with: train.local_batch_size=2 train.grad_accum=8
        tokens_s: 11810
        differs: it is about 608 TFLOP/s in the source, and Megatron counts 51.5 GFLOPs for a token
  - source: AMD-AGI/Primus pull request 884
    with: backend=megatron hw=mi355x model=llama3_70b precision.reduce_dtype=bfloat16
    runs:
      - with: >-
          train.local_batch_size=1 train.grad_accum=16 train.activation_checkpoint=full
          +backend.overrides.recompute_num_layers=30
        tokens_s: 2026
  - source: AMD-AGI/Primus pull request 656
    with: backend=megatron hw=mi355x model=llama3_8b +backend.overrides.use_torch_fsdp2=false
    runs:
      - with: precision=fp8_delayed train.local_batch_size=2 train.grad_accum=2
        tokens_s: 29972
        differs: it is 29.27 samples/s in the source, over a whole MLPerf run with its evaluations
  - source: AMD-AGI/Primus pull request 1011
    with: >-
      backend=megatron hw=mi355x model=qwen3_30b_a3b parallelism.ep=8 train.seq_len=4096 train.local_batch_size=8
      train.grad_accum=8 kernels.dispatch=deepep
    differs: even routing, and the optimizer's state in BF16
    runs:
      - with: ""
        tokens_s: 29209
      - with: precision=fp8_delayed
        tokens_s: 30140
      # The source's "published ref" is of release v26.3, so these two have that release's configs.
      - with: train.activation_checkpoint=full +backend.overrides.recompute_num_layers=5
        tokens_s: 24623
      - with: >-
          precision=fp8_delayed train.activation_checkpoint=full
          +backend.overrides.recompute_num_layers=5
        tokens_s: 25489
  - source: AMD-AGI/Primus pull request 877
    with: >-
      backend=megatron hw=mi355x model=llama3_70b model.vocab_size=32000 lora.rank=16 lora.targets=attention
      parallelism.dp_shard=1 parallelism.dp_replicate=8 train.local_batch_size=1
    differs: Llama 2 under Megatron-Bridge, tuned for MLPerf
    runs:
      - with: precision=fp8_delayed
        tokens_s: 5715
      - with: precision=mxfp4
        tokens_s: 7120
  - source: AMD-AGI/Primus pull request 1022
    with: backend=torchtitan hw=mi325x model=deepseek_v3_16b parallelism.ep=8 train.seq_len=4096
    differs: ordinary attention in place of latent attention
    runs:
      - with: train.local_batch_size=8 train.compile=true train.even_routing=true
        tokens_s: 18143
  - source: AMD-AGI/Primus pull request 935
    with: backend=torchtitan hw=mi355x model=deepseek_v3_16b parallelism.ep=8 train.seq_len=4096
    differs: ordinary attention in place of latent attention; the figures are rounded
    runs:
      - with: train.local_batch_size=9 train.compile=true train.even_routing=true
        tokens_s: 28000
        gib: 190

# Figures whose sources leave out too much to plan them. Plans and reports show them, and nothing is fitted to them.
# Unless stated: one node of 8 GPUs, data parallel, in BF16. `tflops` is by the source's own count.
quoted:
  - source: AMD-AGI/Primus pull request 779
    with: >-
      backend=diffusion model=wan2.2_ti2v_5b hw=mi355x data.frames=121 data.height=480 train.local_batch_size=1
      train.activation_checkpoint=full
    differs: the GPU is not named, and the step may include the encoders
    runs:
      - {with: train.grad_accum=1, samples_s: 0.5693, gib: 27.08}
      - {with: train.grad_accum=8, samples_s: 0.5583, gib: 28.33}
      - {with: train.grad_accum=16, samples_s: 0.5628, gib: 28.33}
  - source: AMD-AGI/Primus@fd1eeab examples/nemo_automodel/configs/MI355X/diffusion
    with: >-
      backend=automodel model=wan2.2_t2v_a14b hw=mi355x data.height=512 data.width=512 train.grad_accum=1
      train.compile=true
    differs: one of the two experts, on clips of an unstated length; the figures are rounded
    runs:
      - {with: train.local_batch_size=32 train.activation_checkpoint=full, samples_s: 3.11, gib: 84.9}
      - {with: train.local_batch_size=8 train.activation_checkpoint=none, samples_s: 3.68, gib: 236.8}
      - {with: train.local_batch_size=6 train.activation_checkpoint=none, samples_s: 3.54, gib: 183.5}
  - source: ROCm/rocm-blogs@d957560 blogs/artificial-intelligence/finetuning-wan-part1
    with: >-
      backend=diffsynth model=wan2.2_ti2v_5b hw=mi300x gpus_per_node=1 data.frames=81 data.height=480 data.width=832
      train.local_batch_size=1 train.grad_accum=1 train.compile=false
    differs: allocated memory, under DeepSpeed with the encoders loaded
    runs:
      - {with: lora.rank=32, gib: 31.34}
      - {with: "", gib: 133.01}
  - source: NVIDIA-NeMo/Megatron-Bridge@067f987 docs/performance-summary-archive.md
    with: backend=megatron model=llama3_8b hw=h100 precision=fp8 train.seq_len=8192
    runs:
      - {with: train.local_batch_size=1 train.grad_accum=16, tokens_s: 14451}
  - source: NVIDIA-NeMo/Automodel@36044ad docs/performance-summary.mdx
    with: backend=automodel hw=h100 train.seq_len=4096 train.grad_accum=16
    runs:
      - with: model=llama3_8b gpus_per_node=1 train.local_batch_size=2 lora.rank=unstated
        tokens_s: 12472.87
      - with: model=qwen3_30b_a3b train.local_batch_size=4 parallelism.ep=8 train.even_routing=true
        tokens_s: 12040
  - source: NVIDIA-NeMo/DFM@0c23efe docs/performance-summary.md
    with: model=wan2.1_t2v_14b hw=h100 train.local_batch_size=1
    differs: 37,440 tokens a clip
    runs:
      - {with: backend=automodel, tflops: 175.88}
      - {with: backend=megatron nodes=16 parallelism.tp=2 parallelism.cp=4, tflops: 325.77}
