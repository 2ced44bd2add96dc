"""What the embedded engine declares to the auto policy: its capabilities and its identity."""

from __future__ import annotations

from trtllm_dyndraft.config.engine import EngineConfig
from trtllm_dyndraft.config.speculative import MAX_TREE_NODES, AutoDraftConfig, DecodingBaseConfig
from trtllm_dyndraft.core.auto.identity import build_model_identity
from trtllm_dyndraft.core.policy import EngineCapabilities
from trtllm_dyndraft.core.shapes import BudgetOptions, get_graph_batch_sizes
from trtllm_dyndraft.engine.dummy_requests import get_max_context_len
from trtllm_dyndraft.engine.engine import Engine
from trtllm_dyndraft.engine.model_runner import ModelRunner

_DEFAULT_MAX_MATCH_LEN = 32


def get_capture_sizes(
    config: EngineConfig, runner: ModelRunner, schedule_keys: tuple[int, ...] | None = ()
) -> list[int]:
    """Return the batch sizes that get CUDA graphs. `schedule_keys` is None for a fixed length."""
    if config.cuda_graph_config is None or not runner.supports_cuda_graphs:
        return []
    max_batch_size = runner.limits.max_batch_size
    return get_graph_batch_sizes(config.cuda_graph_config, max_batch_size, schedule_keys)


def build_budget_options(
    spec: DecodingBaseConfig, auto_config: AutoDraftConfig, runner: ModelRunner
) -> BudgetOptions | None:
    """Enable each option of `auto_config` that the drafter and the verification method support."""
    max_draft_len = runner.limits.max_draft_len
    has_trees = runner.drafter.supports_trees and runner.sampler.method == "match"
    has_branches = has_trees and auto_config.branches
    # Synthetic runs use random weights, whose repetitive output would overrate suffix matches.
    has_matches = has_trees and auto_config.suffix_match and not runner.synthetic
    has_budget = auto_config.per_request or has_branches or has_matches
    if not has_budget or max_draft_len >= MAX_TREE_NODES:
        return None
    max_tokens = min(spec.max_total_draft_tokens or MAX_TREE_NODES, MAX_TREE_NODES - 1)
    max_match_len = 0
    if has_matches:
        max_match_len = min(spec.max_total_draft_tokens or _DEFAULT_MAX_MATCH_LEN, max_tokens)
    if not has_branches:
        max_tokens = min(max_tokens, max_draft_len + max_match_len)
    return BudgetOptions(auto_config.per_request, has_branches, max_match_len, max_tokens + 1)


def build_capabilities(
    config: EngineConfig, auto_config: AutoDraftConfig, runner: ModelRunner
) -> EngineCapabilities:
    assert config.speculative_config is not None
    limits, graph_batch_sizes = runner.limits, get_capture_sizes(config, runner)
    return EngineCapabilities(
        min_draft_len=limits.validate_draft_len(auto_config.min_draft_len),
        max_draft_len=limits.max_draft_len,
        max_batch_size=limits.max_batch_size,
        max_num_tokens=limits.max_verified_tokens,
        max_context_len=get_max_context_len(runner),
        graph_batch_sizes=graph_batch_sizes or None,
        budget=build_budget_options(config.speculative_config, auto_config, runner),
        max_graphs=auto_config.max_graphs,
        max_draft_steps=runner.drafter.max_draft_steps,
        has_ragged_overhead=not graph_batch_sizes,
    )


def build_identity(config: EngineConfig, engine: Engine) -> dict[str, str]:
    """Return the properties that a stored profile must share with this engine."""
    spec, runner = config.speculative_config, engine.runner
    assert spec is not None
    dtype = str(runner.target.dtype).removeprefix("torch.")
    return {
        **build_model_identity(
            config.model,
            spec,
            config.revision,
            dtype=dtype,
            quantization=config.quantization,
            local_files_only=True,
        ),
        # Only this key rules out a profile that has no optional keys.
        "dtype": f"{dtype} with FP8" if config.quantization else dtype,
        "device": engine.hardware,
        "drafter.quantize_drafter": str(runner.drafter.is_quantized),
        "engine.name": "embedded",
        "engine.cuda_graphs": str(bool(get_capture_sizes(config, runner))),
    }
