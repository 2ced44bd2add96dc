"""The simulated machine under both TensorRT-LLM and its fake: processes, ranks, GPU and model."""
