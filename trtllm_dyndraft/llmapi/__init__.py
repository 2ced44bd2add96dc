"""The Python API: LLM, its arguments and its outputs.

Names are imported on first use, so that importing the package loads no dependency.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtllm_dyndraft.config.engine import (
        CudaGraphConfig,
        DecodeCudaGraphConfig,
        KvCacheConfig,
    )
    from trtllm_dyndraft.config.sampling import GuidedDecodingParams, RequestError, SamplingParams
    from trtllm_dyndraft.config.speculative import (
        AutoDraftConfig,
        DFlashDecodingConfig,
        DraftTargetDecodingConfig,
        DSparkDecodingConfig,
        Eagle3DecodingConfig,
        EagleDecodingConfig,
        MTPDecodingConfig,
        NGramDecodingConfig,
    )
    from trtllm_dyndraft.llmapi.llm import LLM
    from trtllm_dyndraft.llmapi.outputs import CompletionOutput, RequestOutput

__all__ = [
    "LLM",
    "AutoDraftConfig",
    "CompletionOutput",
    "CudaGraphConfig",
    "DFlashDecodingConfig",
    "DSparkDecodingConfig",
    "DecodeCudaGraphConfig",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "MTPDecodingConfig",
    "NGramDecodingConfig",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]

_MODULES = (
    "config.speculative",
    "config.engine",
    "config.sampling",
    "llmapi.outputs",
    "llmapi.llm",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for path in _MODULES:
            module = importlib.import_module(f"trtllm_dyndraft.{path}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
