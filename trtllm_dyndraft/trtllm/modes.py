"""The speculative modes of TensorRT-LLM whose draft length the extension varies."""

from __future__ import annotations

from typing import Any

from trtllm_dyndraft.trtllm.layout import (
    GUIDED_DECODING_NAMES,
    REJECTION_SAMPLING_NAMES,
    SUFFIX_AUTOMATON_NAMES,
    has_names,
)
from trtllm_dyndraft.trtllm.versions import UnsupportedError

MAX_DRAFT_STEPS: dict[str, int | None] = {
    "EAGLE3_ONE_MODEL": None,
    "MTP_EAGLE_ONE_MODEL": None,
    "MTP": None,
    "DRAFT_TARGET_ONE_MODEL": None,
    "DFLASH": 1,
    "PARD": 1,
    "SA": 0,
}
"""The drafter's forward passes per step in each mode. None is one pass per draft token."""
BLOCK_MODES = ("DFLASH", "PARD")
"""These modes draft nothing in a request's prefill step."""
_HOST_MODES = ("NGRAM", "USER_PROVIDED", "EAGLE3", "MTP_EAGLE", "DRAFT_TARGET", "AUTO")
"""These modes draft outside the target's forward pass, and apply a schedule themselves."""
_GATE_KEYS = ("acceptance_rate_window_size", "acceptance_window")


def validate_mode(llm_args: Any, *, is_auto: bool) -> bool:
    """Return whether the extension chooses the draft length. Raise if it must but cannot."""
    spec_config = llm_args.speculative_config
    if is_auto:
        _validate_auto(llm_args)
    elif spec_config.spec_dec_mode.name in _HOST_MODES or not (
        spec_config.draft_len_schedule or spec_config.max_concurrency
    ):
        return False
    if reason := get_unsupported_reason(llm_args):
        setting = "auto" if is_auto else "draft_len_schedule or max_concurrency"
        raise UnsupportedError(f"{setting} cannot vary the draft length: {reason}")
    return True


def get_unsupported_reason(llm_args: Any) -> str | None:
    """Return why the draft length must stay fixed with these arguments, or None."""
    spec_config = llm_args.speculative_config
    mode, backend = spec_config.spec_dec_mode, getattr(llm_args, "backend", None) or "pytorch"
    if backend != "pytorch":
        return f"backend={backend!r} has its own model engine. Use backend='pytorch'"
    if mode.name in _HOST_MODES:
        return f"mode {mode.name} drafts outside the model's forward pass. Use a static schedule"
    if mode.name not in MAX_DRAFT_STEPS or not mode.support_dynamic_draft_len():
        return (
            f"this version of TensorRT-LLM runs decoding_type {spec_config.decoding_type} "
            "at max_draft_len only"
        )
    for key in ("use_dynamic_tree", "eagle_choices"):
        if getattr(spec_config, key, None):
            return f"with speculative_config.{key}, TensorRT-LLM always verifies the whole tree"
    has_rejection = getattr(spec_config, "use_rejection_sampling", False)
    if has_rejection and not has_names(REJECTION_SAMPLING_NAMES):
        return (
            "use_rejection_sampling would be inexact, since this version of TensorRT-LLM keeps no "
            "draft probabilities per request. Remove it, or use 1.3.0rc24 or later"
        )
    if llm_args.guided_decoding_backend and not has_names(GUIDED_DECODING_NAMES):
        return (
            "with guided_decoding_backend, this version of TensorRT-LLM computes token masks for "
            "max_draft_len only. Remove it, or use 1.3.0rc24 or later"
        )
    has_automaton = mode.name == "SA" or getattr(spec_config, "sa_config", None)
    if has_automaton and not has_names(SUFFIX_AUTOMATON_NAMES):
        return "the hooks do not recognize this version's SuffixAutomatonManager"
    return None


def count_target_tokens(spec_config: Any, draft_len: int) -> int:
    """Return the tokens per request of a decoding step. 1.3.0rc17 has no method for this."""
    count_tokens = getattr(spec_config, "get_runtime_tokens_per_gen_step", None)
    return count_tokens(draft_len) if count_tokens else draft_len + 1


def _validate_auto(llm_args: Any) -> None:
    spec_config = llm_args.speculative_config
    if any(getattr(spec_config, key, None) for key in _GATE_KEYS):
        raise UnsupportedError(
            "auto replaces the acceptance gate, which turns speculation off permanently: "
            "remove acceptance_rate_window_size and acceptance_rate_threshold"
        )
    if llm_args.context_parallel_size > 1:
        raise UnsupportedError(
            f"auto does not support context_parallel_size={llm_args.context_parallel_size}: it "
            "does not broadcast its choice to those ranks. Use a static draft_len_schedule"
        )
    if spec_config.max_draft_len is None:
        raise UnsupportedError("auto needs speculative_config.max_draft_len, got None")
