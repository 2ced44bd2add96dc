# trtllm-dyndraft serve HuggingFaceTB/SmolLM2-135M-Instruct --config examples/serve.yaml
max_batch_size: 32
max_seq_len: 2048
speculative_config:
  decoding_type: Eagle3
  speculative_model: builtin:smollm2-135m
  max_draft_len: 4
  # Or a table from batch size to length, such as {4: 4, 8: 2, 32: 1}.
  draft_len_schedule: auto
