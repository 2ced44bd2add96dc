"""The TensorRT-LLM extension: the only package that imports `tensorrt_llm`."""
