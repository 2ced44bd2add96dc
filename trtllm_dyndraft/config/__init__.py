"""The configuration classes, under TensorRT-LLM's names, and their YAML form."""
