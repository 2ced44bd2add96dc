# trtllm-dyndraft serve meta-llama/Llama-3.1-8B-Instruct --engine trtllm \
#     --config examples/trtllm_llama_eagle3.yaml
max_batch_size: 64
cuda_graph_config: {max_batch_size: 64, enable_padding: true}
kv_cache_config: {free_gpu_memory_fraction: 0.8}
speculative_config:
  decoding_type: Eagle3
  speculative_model: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
  max_draft_len: 4
  draft_len_schedule: auto
