"""The trtllm-dyndraft command line."""
