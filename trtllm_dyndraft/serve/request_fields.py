"""The request fields of OpenAI and TensorRT-LLM that this server does not implement."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import Any

from trtllm_dyndraft.config.base import format_suggestion
from trtllm_dyndraft.config.upstream_fields import SAMPLING_PARAMS
from trtllm_dyndraft.serve.errors import ApiError


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return True


class _UnitInterval:
    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and 0 <= value <= 1


_ANY_VALUE = _AnyValue()

ACCEPTED_VALUES: dict[str, Container[Any]] = {
    **{
        name: _ANY_VALUE if field.status == "ignored" else field.neutral_values
        for name, field in SAMPLING_PARAMS.items()
    },
    # Accounting, routing and caching hints, and options that apply only to rejected inputs.
    "agent_hierarchy": _ANY_VALUE,
    "conversation_params": _ANY_VALUE,
    "media_io_kwargs": _ANY_VALUE,
    "metadata": _ANY_VALUE,
    "mm_processor_kwargs": _ANY_VALUE,
    "parallel_tool_calls": (False, True),
    "priority": _UnitInterval(),
    "prompt_cache_key": _ANY_VALUE,
    "prompt_cache_options": _ANY_VALUE,
    "prompt_cache_retention": _ANY_VALUE,
    "safety_identifier": _ANY_VALUE,
    "service_tier": _ANY_VALUE,
    "user": _ANY_VALUE,
    "verbosity": ("low", "medium", "high"),
    # Features, with the values that disable them.
    "audio": (),
    "chat_template": (),
    "disaggregated_params": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logprobs_mode": ("raw",),
    "lora_request": (),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "prompt_token_ids_b64": (),
    "reasoning_effort": ("none",),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_p_min": (0, 1e-6),
    "web_search_options": (),
}
"""For each field, the values that are accepted. `null` is accepted in every field."""


def check_unimplemented_field(name: str, value: Any, implemented_names: Collection[str]) -> None:
    """Raise an `ApiError` unless the field is known and `value` has no effect on the output."""
    if name not in ACCEPTED_VALUES:
        name = name[:100]
        raise ApiError(f"unknown field {name!r}{format_suggestion(name, implemented_names)}", name)
    if value not in ACCEPTED_VALUES[name]:
        raise ApiError(f"{name}={value!r:.100} is not supported by the embedded engine", name)
