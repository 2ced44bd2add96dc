"""The arguments of `LLM`, as the embedded engine validates them."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from trtllm_dyndraft.config.base import DEFAULT_IF_NONE, ConfigBase, format_unsupported
from trtllm_dyndraft.config.speculative import LoadFormat, SpeculativeConfig
from trtllm_dyndraft.config.upstream_fields import (
    CUDA_GRAPH_CONFIG,
    DECODING_TYPES,
    KV_CACHE_CONFIG,
    LLM_ARGUMENTS,
)


class CudaGraphConfig(ConfigBase):
    """The batch sizes that get CUDA graphs, and whether other batches are padded up to them."""

    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: NonNegativeInt = 0
    enable_padding: bool = False

    upstream_fields = CUDA_GRAPH_CONFIG

    @model_validator(mode="after")
    def _validate_batch_sizes(self) -> CudaGraphConfig:
        if self.batch_sizes and self.max_batch_size not in (0, max(self.batch_sizes)):
            raise ValueError(
                f"max_batch_size={self.max_batch_size} is not the largest of batch_sizes "
                f"({max(self.batch_sizes)}): set only one of them"
            )
        return self


DecodeCudaGraphConfig = CudaGraphConfig
"""TensorRT-LLM has both names."""


class KvCacheConfig(ConfigBase):
    """The KV cache. Of the limits on its size, the smallest applies."""

    enable_block_reuse: bool = True
    """Keep full pages in a prefix cache, so that a repeated prefix skips its prefill."""
    max_tokens: PositiveInt | None = None
    free_gpu_memory_fraction: Annotated[float, DEFAULT_IF_NONE] = Field(0.9, gt=0, le=1)
    max_gpu_total_bytes: NonNegativeInt = 0
    tokens_per_block: PositiveInt = 32

    upstream_fields = KV_CACHE_CONFIG


class EngineConfig(ConfigBase):
    """The complete configuration of the embedded engine."""

    model: str | Path
    tokenizer: Any = None
    """A transformers tokenizer, or where to load one from. Unset: the model's own."""
    skip_tokenizer_init: bool = False
    revision: str | None = None
    tokenizer_revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["fp8"] | None = None
    """Convert a 16-bit target while it loads. Unset: the checkpoint's own format."""
    device: str | None = None
    """Unset: CUDA if it is available, else the CPU."""
    load_format: LoadFormat = "auto"
    speculative_config: SpeculativeConfig | None = None
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig(enable_padding=True)
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    max_batch_size: Annotated[PositiveInt, DEFAULT_IF_NONE] = 256
    max_num_tokens: Annotated[PositiveInt, DEFAULT_IF_NONE] = 8192
    max_seq_len: int | None = Field(None, ge=2)
    enable_chunked_prefill: bool = True
    disable_overlap_scheduler: bool | None = None
    """Unset: overlap scheduling is on for CUDA and off for the CPU."""
    enable_iter_perf_stats: bool = False
    iter_stats_max_iterations: Annotated[int, DEFAULT_IF_NONE] = Field(
        10_000, ge=-1, le=sys.maxsize
    )
    """-1 keeps every iteration."""
    float64_noise: bool = False
    """Draw sampling noise in float64, so that tokens of very low probability can be sampled."""

    upstream_fields = LLM_ARGUMENTS

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _reject_unsupported_drafter(cls, config: Any) -> Any:
        name = config.get("decoding_type") if isinstance(config, Mapping) else None
        if (field := DECODING_TYPES.get(str(name))) and field.status == "unsupported":
            raise ValueError(format_unsupported(f"decoding_type={name!r}", field.alternative))
        return config

    @field_validator("iter_stats_max_iterations")
    @classmethod
    def _resolve_unlimited_history(cls, count: int) -> int:
        return sys.maxsize if count == -1 else count

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str | None) -> str | None:
        if device and not re.fullmatch(r"(cpu|cuda)(:\d+)?", device):
            raise ValueError(f"use cpu, cuda or cuda:N, not {device!r}")
        return device
