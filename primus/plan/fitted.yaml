# Written by `python -m benchmarks.planner --write`. Each run's errors are from a fit without it.
amd:
  shares:
    matmul: 0.503
    narrowing: 0.91
    experts: 0.19
    te_experts: 0.588
    attention: 0.116
    streaming: 0.565
    overlap: 0.436
  setups:
    mi300x+pytorch: 0.758
    mi325x+aiter: 1.126
    mi355x+aiter: 1.106
nvidia:
  shares:
    matmul: 0.616
    narrowing: 1.002
    experts: 0.188
    te_experts: 0.5
    attention: 0.204
    streaming: 0.711
    overlap: 0.594
  setups:
    h100+pytorch: 0.914
    h200+pytorch: 1.051
runs:
- {gpu: mi300x, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled], source: 0, speed: -0.046, memory: -0.041}
- {gpu: mi300x, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=compiled], source: 0, speed: 0.108, memory: -0.031}
- {gpu: mi300x, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8_rowwise, train.loss=compiled], source: 0, speed: 0.006, memory: -0.054}
- {gpu: mi300x, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8_rowwise, train.loss=compiled], source: 0, speed: 0.053, memory: -0.054}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain], source: 0, speed: 0.034, memory: -0.003}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain], source: 0, speed: 0.104, memory: 0.002}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8_rowwise, train.loss=plain], source: 0, speed: 0.115, memory: -0.012}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain], source: 1, speed: -0.03, memory: -0.01}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain], source: 1, speed: -0.012, memory: -0.006}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, several nodes, train.compile=false], source: 1, speed: 0.066, memory: -0.011}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes], source: 1, speed: 0.008, memory: -0.012}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain], source: 1, speed: -0.119, memory: 0.04}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, CP], source: 1, speed: 0.019, memory: 0.039}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, CP], source: 1, speed: 0.046, memory: 0.025}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes, TP], source: 1, speed: -0.104, memory: 0.02}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes, TP, PP], source: 1, speed: 0.086, memory: -0.179}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes, TP, PP], source: 1, speed: 0.082, memory: -0.012}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes, TP, PP], source: 1, speed: -0.069, memory: -0.101}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes, TP, PP, CP], source: 1, speed: 0.047, memory: -0.108}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes, TP, PP, CP], source: 1, speed: -0.027, memory: -0.122}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, several nodes, TP, PP, CP], source: 1, speed: 0.087, memory: -0.121}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled, several nodes, TP], source: 2, speed: -0.071}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled, several nodes, TP], source: 2, speed: -0.037}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=compiled, several nodes, TP], source: 2, speed: -0.172}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=compiled, several nodes, TP], source: 2, speed: -0.187}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8_rowwise, train.loss=compiled, several nodes, TP], source: 2, speed: -0.0}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8_rowwise, train.loss=compiled, several nodes, TP], source: 2, speed: 0.109}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled, several nodes, TP], source: 2, speed: -0.022}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled, several nodes, TP], source: 2, speed: 0.062}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=compiled, several nodes, TP], source: 2, speed: -0.11}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=compiled, several nodes, TP], source: 2, speed: -0.034}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8_rowwise, train.loss=compiled, several nodes, TP], source: 2, speed: 0.052}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8_rowwise, train.loss=compiled, several nodes, TP], source: 2, speed: 0.185}
- {gpu: h200, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=compiled, several nodes], source: 3, speed: -0.089, memory: -0.081}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, train.compile=false], source: 4, speed: -0.042, memory: 0.001}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, train.compile=false], source: 5, speed: -0.003, memory: 0.003}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, train.compile=false], source: 5, speed: -0.002, memory: 0.007}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, train.compile=false], source: 5, speed: -0.004, memory: 0.031}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain], source: 6, speed: 0.057, memory: -0.003}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain], source: 6, speed: 0.096, memory: 0.011}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain, train.compile=false], source: 7, speed: -0.152, memory: -0.378}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=fp8, train.loss=plain], source: 7, speed: 0.008, memory: -0.011}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, CP, train.compile=false], source: 8, speed: -0.233, memory: -0.043}
- {gpu: h100, attention: pytorch, model: moe, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled, train.compile=false], source: 9, speed: -0.182, memory: 0.48}
- {gpu: h100, attention: pytorch, model: moe, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, CP, train.compile=false], source: 10, speed: 0.227, memory: -0.056}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled], source: 11, speed: -0.2, memory: -0.018}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, several nodes, TP, train.compile=false], source: 11, speed: 0.276, memory: 0.082}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, several nodes, TP, train.compile=false], source: 11, speed: 0.305, memory: 0.096}
- {gpu: h100, attention: pytorch, model: dense, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=plain, several nodes, TP, train.compile=false], source: 11}
- {gpu: mi325x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=fp8_delayed, train.loss=plain], source: 12, speed: -0.005}
- {gpu: mi325x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=fp8_delayed, train.loss=plain, several nodes], source: 12, speed: -0.006}
- {gpu: mi325x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=fp8_delayed, train.loss=plain, several nodes], source: 12, speed: -0.024}
- {gpu: mi325x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=bf16, train.loss=plain, several nodes], source: 12, speed: 0.045}
- {gpu: mi325x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=bf16, train.loss=plain], source: 12, speed: -0.047}
- {gpu: mi325x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=bf16, train.loss=compiled], source: 13, speed: 0.032}
- {gpu: mi355x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=bf16, train.loss=compiled], source: 14, speed: 0.002}
- {gpu: mi355x, attention: aiter, model: dense, lora: false, te_experts: false, traits: [backend=megatron, precision=fp8_delayed, train.loss=compiled], source: 15, speed: -0.128}
- {gpu: mi355x, attention: aiter, model: moe, lora: false, te_experts: true, traits: [backend=megatron, precision=bf16, train.loss=compiled], source: 16, speed: -0.089}
- {gpu: mi355x, attention: aiter, model: moe, lora: false, te_experts: true, traits: [backend=megatron, precision=fp8_delayed, train.loss=compiled], source: 16, speed: -0.096}
- {gpu: mi355x, attention: aiter, model: moe, lora: false, te_experts: true, traits: [backend=megatron, precision=bf16, train.loss=compiled], source: 16, speed: 0.088}
- {gpu: mi355x, attention: aiter, model: moe, lora: false, te_experts: true, traits: [backend=megatron, precision=fp8_delayed, train.loss=compiled], source: 16, speed: 0.083}
- {gpu: mi355x, attention: aiter, model: dense, lora: true, te_experts: false, traits: [backend=megatron, precision=fp8_delayed, train.loss=compiled], source: 17, speed: -0.049}
- {gpu: mi355x, attention: aiter, model: dense, lora: true, te_experts: false, traits: [backend=megatron, precision=mxfp4, train.loss=compiled], source: 17, speed: 0.13}
- {gpu: mi325x, attention: aiter, model: moe, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled], source: 18, speed: -0.071}
- {gpu: mi355x, attention: aiter, model: moe, lora: false, te_experts: false, traits: [backend=torchtitan, precision=bf16, train.loss=compiled], source: 19, speed: 0.107, memory: 0.038}
