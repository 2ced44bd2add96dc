# Llama-3.1-8B's shape with a DSpark head: random weights, and synthetic acceptance at the chat rates
# that its paper reports for Qwen3-4B.
engine: embedded
load_format: dummy
skip_tokenizer_init: true
max_batch_size: 256
max_seq_len: 4608
kv_cache_config: {max_tokens: 150000, enable_block_reuse: false}  # The runs repeat prompts.
speculative_config:
  decoding_type: DSpark
  speculative_model: benchmarks/shapes/llama-3.1-8b-dspark
  max_draft_len: 7
  draft_len_schedule: auto
  rejection_sample_method: synthetic
  synthetic_acceptance_rates: [0.74, 0.54, 0.40, 0.30, 0.23, 0.17, 0.13]
