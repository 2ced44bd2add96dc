"""The tuning rules. Each recommends one setting with a reason, or names the input that it lacks.

A rule receives the config with the overrides of earlier rules applied, and does not modify it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trtllm_dyndraft.tune.context import (
    DEFAULT_MAX_NUM_TOKENS,
    GPU_RESERVE_BYTES,
    LlmArgs,
    TuningContext,
    clip_batch_sizes,
)
from trtllm_dyndraft.tune.hardware import GIB
from trtllm_dyndraft.tune.schedule import select_graph_batch_sizes
from trtllm_dyndraft.tune.sla import check_sla

PREFILL_BURST_FACTOR = 4
"""Prompts arrive in bursts: reserve this multiple of the mean prefill tokens per step."""
HOST_KV_HEADROOM = 1.25
"""For the drafter's KV, and for requests that are longer than the mean."""
REPLICA_UTILISATION = 0.8
TOKEN_ALIGNMENT = 256
_GPUS_PER_HOST = 8
_NEEDS_LENGTHS = "needs --input-len and --output-len"
_LENGTH_KEYS = (
    *("max_concurrency", "num_nextn_predict_layers", "max_total_draft_tokens"),
    *("use_dynamic_tree", "dynamic_tree_max_topK", "eagle_choices", "auto_config"),
)
"""The other ways of setting a draft's length or shape, which a schedule of chains replaces."""


@dataclass(frozen=True)
class Recommendation:
    reason: str
    value: Any = None
    """None leaves the setting as it is."""
    override: Mapping[str, Any] = field(default_factory=dict)
    """To merge into the config. A None removes its key."""


def recommend_tensor_parallel_size(context: TuningContext, config: LlmArgs) -> Recommendation:
    """Return the fewest devices that hold the weights and the KV at the given concurrency."""
    hardware, size = context.hardware, context.model_size
    if skipped := _check_memory_known(context):
        return skipped
    assert size is not None
    if any((config.get(f"{kind}_parallel_size") or 1) > 1 for kind in ("pipeline", "context")):
        return Recommendation("the base config splits the model in other ways too")
    if hardware.is_cpu and context.constraints.server != "vllm":
        return Recommendation("a CPU engine is not split: run one replica for each NUMA node")
    max_count = hardware.count or _GPUS_PER_HOST
    counts = [2**p for p in range(max_count.bit_length()) if size.num_heads % 2**p == 0]
    required_tokens = (context.constraints.concurrency or 1) * (context.request_len or 1)
    kv_tokens = {count: context.estimate_kv_cache(count).num_tokens for count in counts}
    count = next((n for n in counts if kv_tokens[n] >= required_tokens), counts[-1])
    weights = f"{size.weight_bytes / GIB:.1f} GiB of weights"
    if not kv_tokens[counts[-1]]:
        return Recommendation(f"{weights} do not fit on {hardware}")
    if hardware.is_cpu:
        count, reason = counts[-1], f"one rank for each NUMA node of {hardware}"
    elif kv_tokens[count] >= required_tokens:
        reason = (
            f"the fewest of {hardware} that hold {weights} and KV for {required_tokens:,} tokens"
        )
    else:
        reason = f"even this many of {hardware} lack KV for {required_tokens:,} tokens"
    if count < _get_tensor_parallel_size(config) <= max_count:
        return Recommendation(
            f"{count} would hold the model, but the base config's is kept for its speed"
        )
    return Recommendation(reason, count, {"tensor_parallel_size": count})


def recommend_max_batch_size(context: TuningContext, config: LlmArgs) -> Recommendation:
    """Return the minimum of the limits from the concurrency, the SLA and the KV memory."""
    if context.constraints.concurrency:
        source = "--concurrency"
    elif config.get("max_batch_size"):
        source = "the base config's"
    else:
        source = "the largest batch that was measured"
    limits = {source: context.batch_sizes[-1]}
    if (sla_result := check_sla(context)) and sla_result.batch_size:
        limits["the largest batch that meets the SLA"] = sla_result.batch_size
    tokens = context.estimate_kv_cache(_get_tensor_parallel_size(config)).num_tokens
    if tokens and (request_len := context.request_len):
        num_requests = max(tokens // request_len, 1)
        limits[f"the requests of {request_len:,} tokens that fit in KV memory"] = num_requests
    reason, size = min(limits.items(), key=lambda limit: limit[1])
    return Recommendation(reason, size, {"max_batch_size": size})


def recommend_draft_len_schedule(context: TuningContext, config: LlmArgs) -> Recommendation:
    """Return the non-increasing table with the best predicted goodput, up to `max_batch_size`."""
    bounds = clip_batch_sizes(context.schedule, config["max_batch_size"])
    schedule = {bound: context.get_draft_len(bound) for bound in bounds}
    max_draft_len = max(schedule.values())
    if not max_draft_len:
        reason = "speculation is predicted to lose at every batch size"
        return Recommendation(reason, "off", {"speculative_config": None})
    rates = " ".join(
        f"{r:.2f}" for r in context.perf_model.profile.acceptance_rates[:max_draft_len]
    )
    changes = dict.fromkeys(_LENGTH_KEYS) | {
        "max_draft_len": max_draft_len,
        "draft_len_schedule": schedule,
    }
    return Recommendation(
        f"the best goodput at {context.perf_model.context_len:,} tokens of context "
        f"and acceptance rates {rates}",
        schedule,
        {"speculative_config": changes},
    )


def recommend_cuda_graph_config(context: TuningContext, config: LlmArgs) -> Recommendation:
    if not context.has_graphs:
        return Recommendation("there are no CUDA graphs")
    if context.constraints.server == "vllm":
        return Recommendation("vLLM chooses its own")
    allowed_sizes = clip_batch_sizes(context.batch_sizes, config["max_batch_size"])
    sizes = select_graph_batch_sizes(context.perf_model, allowed_sizes, context.schedule)
    return Recommendation(
        "each tier's last size, and the sizes that are faster than every larger one in their tier",
        f"{len(sizes)} up to {sizes[-1]}",
        {
            "cuda_graph_config": {
                "batch_sizes": sizes,
                "enable_padding": True,
                "max_batch_size": None,
            }
        },
    )


def recommend_max_num_tokens(context: TuningContext, config: LlmArgs) -> Recommendation:
    """Return a full batch's decode tokens, drafts included, plus one step's prefill tokens."""
    batch_size, perf_model = config["max_batch_size"], context.perf_model
    # The scheduler counts every request at the longest draft, whatever the schedule picks.
    num_decode_tokens = batch_size * (1 + context.get_draft_len(1))
    override: dict[str, Any] = {}
    if not config.get("enable_chunked_prefill", True):
        num_prefill_tokens = _get_max_seq_len(context, config)
        if not num_prefill_tokens:
            return Recommendation("without chunked prefill it needs max_seq_len in the base config")
        reason = f"the whole context of {num_prefill_tokens:,}, since chunked prefill is off"
    elif (steady_state := context.predict_steady_state(batch_size)) and perf_model.input_len:
        step_s = perf_model.predict_step_ms(batch_size, context.get_draft_len(batch_size)) / 1000
        num_prompts = min(
            math.ceil(PREFILL_BURST_FACTOR * steady_state.requests_per_s * step_s), batch_size
        )
        num_prefill_tokens = num_prompts * perf_model.input_len
        override = {"enable_chunked_prefill": True}
        reason = f"{num_prompts} x {perf_model.input_len:,} for new prompts, chunked if longer"
    elif num_decode_tokens > (
        num_prefill_tokens := config.get("max_num_tokens") or DEFAULT_MAX_NUM_TOKENS
    ):
        reason = f"the present {num_prefill_tokens:,} for prompts, which alone could not hold them"
    else:
        return Recommendation(_NEEDS_LENGTHS)
    max_num_tokens = (
        math.ceil((num_decode_tokens + num_prefill_tokens) / TOKEN_ALIGNMENT) * TOKEN_ALIGNMENT
    )
    reason = f"{num_decode_tokens:,} decode tokens with their drafts, plus {reason}"
    return Recommendation(reason, max_num_tokens, {"max_num_tokens": max_num_tokens, **override})


def recommend_free_gpu_memory_fraction(context: TuningContext, config: LlmArgs) -> Recommendation:
    """Return all but the reserve on a GPU, and only what the load needs of shared host memory."""
    if skipped := _check_memory_known(context):
        return skipped
    if context.constraints.server == "vllm":
        return Recommendation(
            "vLLM's gpu-memory-utilization means something else, and keeps its default"
        )
    fraction, tokens = context.estimate_kv_cache(_get_tensor_parallel_size(config))
    if not tokens:
        return Recommendation(f"the weights leave no memory for KV on {context.hardware}")
    if not context.hardware.is_cpu:
        reason = f"KV for {tokens:,} tokens, with {GPU_RESERVE_BYTES // GIB} GiB reserved"
    elif context.request_len:
        batch_tokens = config["max_batch_size"] * context.request_len
        required_tokens = max(batch_tokens, _get_max_seq_len(context, config))
        fraction = min(fraction, fraction * HOST_KV_HEADROOM * required_tokens / tokens + 0.01)
        reason = f"{required_tokens:,} tokens, for a full batch or context, up to half of memory"
    else:
        return Recommendation(_NEEDS_LENGTHS)
    fraction = max(math.floor(100 * fraction), 1) / 100
    return Recommendation(
        reason, fraction, {"kv_cache_config": {"free_gpu_memory_fraction": fraction}}
    )


def recommend_replicas(context: TuningContext, config: LlmArgs) -> Recommendation:
    """Return the server count for `target_qps` and `concurrency`. It overrides no config key."""
    constraints, batch_size = context.constraints, config["max_batch_size"]
    replica_counts = {}
    if constraints.target_qps:
        if not (steady_state := context.predict_steady_state(batch_size)):
            return Recommendation(_NEEDS_LENGTHS)
        reason = f"each serves {steady_state.requests_per_s:.3g} requests/s"
        count = math.ceil(
            constraints.target_qps / (REPLICA_UTILISATION * steady_state.requests_per_s)
        )
        replica_counts[f"{reason}, and runs at most {REPLICA_UTILISATION:.0%} full"] = count
    if constraints.concurrency:
        reason = f"each holds {batch_size} of {constraints.concurrency} requests"
        replica_counts[reason] = math.ceil(constraints.concurrency / batch_size)
    if not replica_counts:
        return Recommendation("needs --target-qps or --concurrency")
    return Recommendation(*max(replica_counts.items(), key=lambda item: item[1]))


RULES: Mapping[str, Callable[[TuningContext, LlmArgs], Recommendation]] = {
    "tensor_parallel_size": recommend_tensor_parallel_size,
    "max_batch_size": recommend_max_batch_size,
    "draft_len_schedule": recommend_draft_len_schedule,
    "cuda_graph_config": recommend_cuda_graph_config,
    "max_num_tokens": recommend_max_num_tokens,
    "free_gpu_memory_fraction": recommend_free_gpu_memory_fraction,
    "replicas": recommend_replicas,
}


def _check_memory_known(context: TuningContext) -> Recommendation | None:
    """Return an empty recommendation if the device memory or the model size is unknown."""
    if not context.hardware.bytes_per_device:
        name = "CPU" if context.hardware.is_cpu else context.hardware.name
        return Recommendation(
            f"the memory of {name} is unknown: say it, as in --hardware '{name} 80GB'"
        )
    return None if context.model_size else Recommendation("the model's size is unknown")


def _get_tensor_parallel_size(config: LlmArgs) -> int:
    return config.get("tensor_parallel_size") or 1


def _get_max_seq_len(context: TuningContext, config: LlmArgs) -> int:
    """Return the maximum request length, or 0 if that is unknown."""
    return config.get("max_seq_len") or getattr(context.model_size, "max_positions", 0)
