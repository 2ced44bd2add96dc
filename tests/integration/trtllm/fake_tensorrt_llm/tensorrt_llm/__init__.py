"""A fake of TensorRT-LLM 1.3 without torch, for CI. `make test-upstream` checks it.

It has upstream's names, and its control flow and KV accounting around the draft length. The
variable FAKE_TRTLLM_LAYOUT selects where the draft length and `_get_graphs_to_capture` are:

- `model_engine`, as in 1.3.0rc24: both are on `PyTorchModelEngine`.
- `decoder_runner`: `_get_graphs_to_capture` is on `DecoderRunner`.
- `decoder_graphs`, as in 1.4: it is on `DecoderCudaGraphs`, and the length is on `PyExecutor`.
"""

import os

LAYOUT = os.environ.get("FAKE_TRTLLM_LAYOUT", "model_engine")

from tensorrt_llm.llmapi.llm import LLM, DisaggregatedParams, SamplingParams  # noqa: E402

__all__ = ["LLM", "DisaggregatedParams", "SamplingParams"]
