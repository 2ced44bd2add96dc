"""The interface between `LLM` and an engine, and what each engine supports."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from trtllm_dyndraft.config.engine import EngineConfig
    from trtllm_dyndraft.llmapi.outputs import RequestOutput

type EngineName = Literal["trtllm", "embedded"]
type Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with `prompt` or `prompt_token_ids`."""
type IterationStats = dict[str, Any]
type Listener = Callable[[IterationStats | None, list[RequestOutput]], None]
"""Receives an iteration's stats (None for an update between iterations) and the changed outputs."""


class Backend(Protocol):
    """The members that both engines implement. `LLM` documents them."""

    @property
    def config(self) -> EngineConfig: ...

    @property
    def tokenizer(self) -> Any: ...

    @property
    def hardware(self) -> str: ...

    def generate(self, inputs: Any, sampling_params: Any, **kwargs: Any) -> Any: ...

    def generate_async(self, inputs: Any, sampling_params: Any, **kwargs: Any) -> Any: ...

    def get_stats(self) -> list[IterationStats]: ...

    def shutdown(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class BackendCapabilities:
    can_switch_policy: bool
    """`LLM.policy` and `LLM.set_draft_policy` are available."""
    can_pause: bool
    """`LLM.paused` is available."""
    has_validated_config: bool
    """`EngineConfig` validates the arguments, and its defaults are the values in effect."""


CAPABILITIES: Mapping[EngineName, BackendCapabilities] = {
    "embedded": BackendCapabilities(
        can_switch_policy=True, can_pause=True, has_validated_config=True
    ),
    "trtllm": BackendCapabilities(
        can_switch_policy=False, can_pause=False, has_validated_config=False
    ),
}
