# Llama-3.1-8B's shape with an EAGLE-3 head: random weights, and synthetic acceptance at chat rates.
engine: embedded
load_format: dummy
skip_tokenizer_init: true
max_batch_size: 256
max_seq_len: 4608
kv_cache_config: {max_tokens: 150000, enable_block_reuse: false}  # The runs repeat prompts.
speculative_config:
  decoding_type: Eagle3
  speculative_model: benchmarks/shapes/llama-3.1-8b-eagle3
  max_draft_len: 8
  draft_len_schedule: auto
  rejection_sample_method: synthetic
  synthetic_acceptance_rates: [0.75, 0.54, 0.38, 0.26, 0.18, 0.125, 0.087, 0.06]
