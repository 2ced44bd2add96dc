from tensorrt_llm.llmapi.llm import GuidedDecodingParams
from tensorrt_llm.llmapi.llm_args import (
    CudaGraphConfig,
    Eagle3DecodingConfig,
    KvCacheConfig,
    MTPDecodingConfig,
)

__all__ = [
    "CudaGraphConfig",
    "Eagle3DecodingConfig",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "MTPDecodingConfig",
]
