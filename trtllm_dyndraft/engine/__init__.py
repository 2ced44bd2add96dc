"""The embedded engine: requests, KV pages, scheduling, CUDA graphs and the executor loop."""
