# Stock trtllm-serve reads this file as it is. The variable turns auto on:
# TRTLLM_DYNDRAFT=auto trtllm-serve deepseek-ai/DeepSeek-V3 --config examples/trtllm_deepseek_mtp.yaml
tensor_parallel_size: 8
moe_expert_parallel_size: 8
enable_attention_dp: true
max_batch_size: 64 # For each rank.
cuda_graph_config: {max_batch_size: 64, enable_padding: true}
kv_cache_config: {free_gpu_memory_fraction: 0.7}
speculative_config:
  decoding_type: MTP
  max_draft_len: 3
  # Auto's fallback. With TRTLLM_DYNDRAFT=static, all ranks follow this table together.
  draft_len_schedule: {8: 3, 32: 2, 64: 1}
