"""The inputs of the tuning rules, and the values derived from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from trtllm_dyndraft.bench.acceptance import parse_speculative_config
from trtllm_dyndraft.config.engine import CudaGraphConfig, EngineConfig
from trtllm_dyndraft.config.schedule import get_draft_len_for_batch_size
from trtllm_dyndraft.config.speculative import DecodingBaseConfig
from trtllm_dyndraft.core.shapes import get_graph_batch_sizes
from trtllm_dyndraft.tune.constraints import TuningConstraints
from trtllm_dyndraft.tune.hardware import GIB, Hardware
from trtllm_dyndraft.tune.model_size import ModelSize
from trtllm_dyndraft.tune.performance_model import PerformanceModel, SteadyState
from trtllm_dyndraft.tune.schedule import optimize_schedule

LlmArgs = Mapping[str, Any]
"""The arguments of `LLM`, as in trtllm-serve's YAML."""

GPU_RESERVE_BYTES = 4 * GIB
"""The memory reserved on each GPU for the drafter, CUDA graphs and activations."""
MAX_GPU_FRACTION, MAX_HOST_FRACTION = 0.95, 0.5
MAX_BATCH_SIZE = 2048
"""TensorRT-LLM's default. More concurrency than this is spread over replicas."""
DEFAULT_MAX_NUM_TOKENS = EngineConfig.model_fields["max_num_tokens"].default


def require_drafter(base: LlmArgs) -> DecodingBaseConfig:
    if spec_config := parse_speculative_config(base):
        return spec_config
    raise ValueError("there is no drafter to tune: give --config a file with a speculative_config")


def get_batch_sizes(base: LlmArgs, max_batch_size: int) -> list[int]:
    """Return the sizes that batches are padded to: the base config's, or TensorRT-LLM's own."""
    configured_sizes = CudaGraphConfig(**base.get("cuda_graph_config") or {}).batch_sizes
    return get_graph_batch_sizes(
        CudaGraphConfig(batch_sizes=configured_sizes and [*configured_sizes, max_batch_size]),
        max_batch_size,
        (),
    )


def clip_batch_sizes(sizes: Iterable[int], max_batch_size: int) -> list[int]:
    """Return the `sizes` below `max_batch_size`, then `max_batch_size`, ascending."""
    return sorted({size for size in sizes if size < max_batch_size} | {max_batch_size})


def resolve_max_batch_size(base: LlmArgs, constraints: TuningConstraints, default: int) -> int:
    if constraints.concurrency:
        return min(constraints.concurrency, MAX_BATCH_SIZE)
    return base.get("max_batch_size") or default


class KvCacheEstimate(NamedTuple):
    free_memory_fraction: float
    num_tokens: int


@dataclass(frozen=True)
class TuningContext:
    base: LlmArgs
    constraints: TuningConstraints
    perf_model: PerformanceModel
    hardware: Hardware
    model_size: ModelSize | None

    @cached_property
    def batch_sizes(self) -> list[int]:
        """The candidate batch sizes, ascending."""
        max_batch_size = resolve_max_batch_size(
            self.base, self.constraints, self.perf_model.max_batch_size
        )
        return get_batch_sizes(self.base, max_batch_size)

    @cached_property
    def draft_lens(self) -> range:
        """The candidate draft lengths: those that `base` allows and the profile timed."""
        max_timed_len = self.perf_model.max_draft_len
        max_draft_len = min(
            require_drafter(self.base).max_draft_len or max_timed_len, max_timed_len
        )
        if not max_draft_len:
            raise ValueError("the profile timed no step with a draft: measure a new one")
        return range(self.constraints.min_draft_len, max_draft_len + 1)

    @cached_property
    def schedule(self) -> dict[int, int]:
        is_padded = self.has_graphs and self.constraints.server == "trtllm"
        return optimize_schedule(self.perf_model, self.batch_sizes, self.draft_lens, is_padded)

    @property
    def has_graphs(self) -> bool:
        return not self.hardware.is_cpu and self.base.get("cuda_graph_config", {}) is not None

    def get_draft_len(self, batch_size: int) -> int:
        return get_draft_len_for_batch_size(self.schedule, batch_size)

    def predict_steady_state(self, batch_size: int) -> SteadyState | None:
        return self.perf_model.predict_steady_state(batch_size, self.get_draft_len(batch_size))

    @property
    def request_len(self) -> int | None:
        input_len, output_len = self.perf_model.input_len, self.perf_model.output_len
        return input_len + output_len if input_len and output_len else None

    def estimate_kv_cache(self, tensor_parallel_size: int) -> KvCacheEstimate:
        """Return the largest KV cache that fits beside the weights. It is empty if unknown."""
        size, device_bytes = self.model_size, self.hardware.bytes_per_device or 0
        if not size or (free_bytes := device_bytes - size.weight_bytes / tensor_parallel_size) <= 0:
            return KvCacheEstimate(0.0, 0)
        gpu_fraction = min(max(1 - GPU_RESERVE_BYTES / free_bytes, 0.0), MAX_GPU_FRACTION)
        fraction = MAX_HOST_FRACTION if self.hardware.is_cpu else gpu_fraction
        # With more ranks than KV heads, the heads are replicated.
        token_bytes = size.kv_token_bytes / min(tensor_parallel_size, size.num_kv_heads)
        return KvCacheEstimate(fraction, int(free_bytes * fraction / token_bytes))
