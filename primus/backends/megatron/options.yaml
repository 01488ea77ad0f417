# Every field of Megatron Core's transformer, wrapper and optimizer configs, and two flags of Megatron-LM:
# micro_batch_size and use_torch_fsdp2. A test keeps the list true.
# What `backend.overrides` may set, with its kinds of value; `=word` stands for that word alone.
open:
  activation_func_fp8_input_store: [bool]
  apply_rope_fusion: [bool]
  attention_backend: [=auto, =flash, =fused, =unfused]
  attention_dropout: [float]
  average_in_collective: [bool]
  batch_p2p_comm: [bool]
  batch_p2p_sync: [bool]
  bias_activation_fusion: [bool]
  bias_dropout_fusion: [bool]
  bucket_size: [int]
  check_for_large_grads: [bool]
  check_for_nan_in_grad: [bool]
  clone_scatter_output_in_embedding: [bool]
  cpu_offloading: [bool]
  cpu_offloading_activations: [bool]
  cpu_offloading_double_buffering: [bool]
  cpu_offloading_num_layers: [int]
  cross_entropy_fusion_impl: [=native, =te]
  deallocate_pipeline_outputs: [bool]
  deterministic_mode: [bool]
  disable_bf16_reduced_precision_matmul: [bool]
  disable_parameter_transpose_cache: [bool]
  first_last_layers_bf16: [bool]
  fp8: [=e4m3, =hybrid]
  fp8_amax_compute_algo: [=most_recent, =max]
  fp8_amax_history_len: [int]
  fp8_dot_product_attention: [bool]
  fp8_margin: [int]
  fp8_multi_head_attention: [bool]
  fp8_recipe: [=tensorwise, =delayed, =mxfp8, =blockwise]
  fp8_wgrad: [bool]
  fused_single_qkv_rope: [bool]
  grad_reduce_in_fp32: [bool]
  gradient_accumulation_fusion: [bool]
  hidden_dropout: [float]
  micro_batch_size: [int]
  moe_aux_loss_coeff: [float, list]
  moe_deepep_num_sms: [int]
  moe_expert_capacity_factor: [float, None]
  moe_flex_dispatcher_backend: [=deepep, =hybridep]
  moe_hybridep_num_sms: [int]
  moe_input_jitter_eps: [float, None]
  moe_pad_expert_input_to_capacity: [bool]
  moe_permute_fusion: [bool]
  moe_router_dtype: [=fp32, =fp64, None]
  moe_router_fusion: [bool]
  moe_router_load_balancing_type: [=aux_loss, =seq_aux_loss, =global_aux_loss, =none, list]
  moe_router_padding_for_quantization: [bool, None]
  moe_shared_expert_overlap: [bool]
  moe_token_dispatcher_type: [=allgather, =alltoall, =flex]
  moe_token_drop_policy: [=probs, =position]
  moe_z_loss_coeff: [float, None]
  num_layers_at_end_in_bf16: [int]
  num_layers_at_start_in_bf16: [int]
  overlap_grad_reduce: [bool]
  overlap_param_gather: [bool]
  pad_buckets_for_high_nccl_busbw: [bool]
  recompute_modules: [list]
  recompute_num_layers: [int]
  tp_only_amax_red: [bool]
  transformer_impl: [=local, =transformer_engine]
  use_te_activation_func: [bool]
  use_torch_fsdp2: [bool]
set elsewhere:
  model= and the model.* keys:
    [ffn_hidden_size, hidden_size, kv_channels, kv_lora_rank, layernorm_epsilon, mscale, mscale_all_dim,
     multi_latent_attention, num_attention_heads, num_layers, num_query_groups, original_max_position_embeddings,
     q_lora_rank, qk_head_dim, qk_layernorm, qk_pos_emb_head_dim, rope_type, rotary_base, rotary_scaling_factor,
     v_head_dim]
  the model.moe.* keys:
    [moe_ffn_hidden_size, moe_layer_freq, moe_router_bias_update_rate, moe_router_enable_expert_bias,
     moe_router_group_topk, moe_router_num_groups, moe_router_pre_softmax, moe_router_score_function, moe_router_topk,
     moe_router_topk_limited_devices, moe_router_topk_scaling_factor, moe_shared_expert_intermediate_size,
     num_moe_experts]
  parallelism= and the parallelism.* keys:
    [account_for_embedding_in_pipeline_split, account_for_loss_in_pipeline_split, expert_model_parallel_size,
     expert_tensor_parallel_size, num_distributed_optimizer_instances, num_layers_in_first_pipeline_stage,
     num_layers_in_last_pipeline_stage, pipeline_model_parallel_layout, pipeline_model_parallel_size,
     sequence_parallel, tensor_model_parallel_size, use_distributed_optimizer]
  precision=:
    [autocast_dtype, bf16, enable_autocast, fp16, params_dtype, pipeline_dtype]
  the optimizer.* keys:
    [adam_beta1, adam_beta2, adam_eps, clip_grad, lr, min_lr, weight_decay]
  train.activation_checkpoint:
    [moe_layer_recompute, recompute_granularity, recompute_method]
  train.loss:
    [calculate_per_token_loss, cross_entropy_loss_fusion]
  train.even_routing:
    [moe_router_force_load_balancing]
  kernels.grouped_mm:
    [moe_grouped_gemm, moe_use_legacy_grouped_gemm]
  seed, or checkpoint.init_from:
    [embedding_init_method, embedding_init_method_std, init_method, init_method_std, init_model_with_meta_device,
     output_layer_init_method, perform_initialization, use_cpu_initialization]
not run:
  Primus builds the optimizer, on the GPU, from the optimizer.* keys:
    [apply_wd_to_qk_layernorm, decoupled_lr, decoupled_min_lr, decoupled_weight_decay, exp_avg_dtype,
     exp_avg_sq_dtype, hysteresis, initial_loss_scale, log_num_zeros_in_grad, loss_scale, loss_scale_window,
     main_grads_dtype, main_params_dtype, min_loss_scale, muon_extra_scale_factor, muon_fp32_matmul_prec,
     muon_momentum, muon_num_ns_steps, muon_scale_mode, muon_split_qkv, muon_tp_mode, muon_use_nesterov, optimizer,
     optimizer_cpu_offload, optimizer_offload_fraction, overlap_cpu_optimizer_d2h_h2d,
     overlap_param_gather_with_optimizer_step, pin_cpu_grads, pin_cpu_params, sgd_momentum, store_param_remainders,
     use_precision_aware_optimizer, use_torch_optimizer_for_cpu_offload]
  weights are kept in BF16 or float32:
    [fp4, fp4_param, fp4_quantizer_factory, fp4_recipe, fp8_param, fp8_param_gather, fp8_quantizer_factory,
     keep_fp8_transpose_cache, kitchen_attention_backend, quant_recipe, reuse_grad_buf_for_mxfp8_param_ag,
     use_kitchen, use_kitchen_attention]
  it is for inference:
    [batch_invariant_mode, cache_mla_latents, flash_decode, inference_fuse_tp_communication, inference_rng_tracker,
     inference_sampling_seed, mlp_chunks_for_prefill, symmetric_ar_type, use_inference_optimized_layers]
  the sharding is PyTorch's FSDP2, and not Megatron's own:
    [data_parallel_sharding_strategy, fsdp_double_buffer, fsdp_manual_registration, gradient_reduce_div_fusion,
     outer_dp_sharding_strategy, preserve_fp32_weights, suggested_communication_unit_size, use_custom_fsdp,
     use_megatron_fsdp]
  there is no context parallelism and no interleaved pipeline:
    [align_param_gather, context_parallel_size, cp_comm_type, delay_wgrad_compute,
     ep_overlap_early_attn_memory_release, hierarchical_context_parallel_sizes, hybrid_context_parallel,
     max_seqlen_per_dp_cp_rank, microbatch_group_size_per_vp_stage, overlap_moe_expert_parallel_comm,
     overlap_p2p_comm, overlap_p2p_comm_warmup_flush, virtual_pipeline_model_parallel_size]
  it makes another model, which could not be saved or exported as this one:
    [activation_func, activation_func_clamp_value, add_bias_linear, add_qkv_bias,
     apply_residual_connection_post_layernorm, attention_output_gate, beta_fast, beta_slow, dsa_indexer_head_dim,
     dsa_indexer_loss_coeff, dsa_indexer_n_heads, dsa_indexer_topk, dsa_indexer_use_sparse_loss,
     experimental_attention_variant, gated_linear_unit, glu_linear_offset, hetereogenous_dist_checkpoint,
     heterogeneous_block_specs, is_hybrid_model, layernorm_zero_centered_gamma, linear_attention_freq,
     linear_conv_kernel_dim, linear_key_head_dim, linear_num_key_heads, linear_num_value_heads, linear_value_head_dim,
     mamba_head_dim, mamba_num_groups, mamba_num_heads, mamba_state_dim, moe_apply_probs_on_input, moe_latent_size,
     moe_shared_expert_gate, mrope_section, mtp_loss_scaling_factor, mtp_num_layers, mtp_standalone, no_rope_freq,
     normalization, qk_clip, qk_clip_alpha, qk_clip_threshold, qk_l2_norm, rotary_interleaved, rotary_percent,
     softmax_scale, softmax_type, use_fused_weighted_squared_relu, use_mamba_mem_eff_path, window_attn_skip_freq,
     window_size]
  it is deprecated, or belongs to a part of Megatron that Primus does not run:
    [_cpu_offloading_context, apply_query_key_layer_scaling, async_tensor_model_parallel_allreduce,
     attention_softmax_in_fp32, barrier_with_L1_time, config_logger_dir, cpu_offloading_weights, cuda_graph_impl,
     cuda_graph_retain_backward_graph, cuda_graph_scope, cuda_graph_use_single_mempool, cuda_graph_warmup_steps,
     defer_embedding_wgrad_compute, disable_symmetric_registration, distribute_saved_activations, enable_cuda_graph,
     external_cuda_graph, finalize_model_grads_func, fine_grained_activation_offloading, fp32_residual_connection,
     fp8_interval, grad_scale_func, grad_sync_func, log_max_attention_logit, masked_softmax_fusion,
     memory_efficient_layer_norm, min_offloaded_tensor_size, moe_enable_deepep, moe_enable_routing_replay,
     moe_extended_tp, moe_per_layer_logging, moe_router_padding_for_fp8, moe_token_dropping, nccl_ub, no_sync_func,
     num_microbatches_with_partial_activation_checkpoints, offload_modules, param_sync_func, persist_layer_norm,
     pipeline_model_parallel_comm_backend, reduce_scatter_with_fp32_accumulation, test_mode, timers,
     tp_comm_atomic_ag, tp_comm_atomic_rs, tp_comm_bootstrap_backend, tp_comm_bulk_dgrad, tp_comm_bulk_wgrad,
     tp_comm_overlap, tp_comm_overlap_ag, tp_comm_overlap_disable_fc1, tp_comm_overlap_disable_qkv,
     tp_comm_overlap_rs, tp_comm_overlap_rs_dgrad, tp_comm_split_ag, tp_comm_split_rs, use_ring_exchange_p2p,
     use_te_rng_tracker, variable_seq_lengths, wgrad_deferral_limit]
