# SmolLM2-135M-Instruct with the built-in head, as the CPU figures use it.
engine: embedded
device: cpu
dtype: float32
kv_cache_config: {enable_block_reuse: false}  # The runs repeat prompts.
speculative_config:
  decoding_type: Eagle3
  speculative_model: builtin:smollm2-135m
  max_draft_len: 6
  draft_len_schedule: auto
