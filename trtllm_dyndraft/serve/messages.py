"""The messages between the front end and the engine process."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from trtllm_dyndraft.config.sampling import SamplingParams

type Logprobs = dict[int, float]
"""The logprobs at one position, by token id: the emitted token's and the top tokens'."""


@dataclass(frozen=True)
class EngineInfo:
    """Sent once over the control pipe, when the model is loaded."""

    tokenizer: Any
    max_seq_len: int
    max_batch_size: int
    iter_stats_max_iterations: int


class AddRequest(Struct, array_like=True, tag=True):
    """Start `params.n` choices for each prompt."""

    request_id: int
    prompts: list[list[int]]
    params: SamplingParams
    cache_salt: str | None = None
    is_prompt_only: bool = False
    """Whether to drop the generated token."""


class AbortRequest(Struct, array_like=True, tag=True):
    request_id: int


class ChoiceDiff(Struct, array_like=True, gc=False):
    """One choice's new output."""

    request_id: int
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]
    finish_reason: str | None
    stop_reason: str | int | None
    avg_decoded_tokens_per_iter: float


class PrefillResult(Struct, array_like=True):
    """Sent once for each prompt, with its first diff."""

    request_id: int
    prompt_index: int
    num_cached_tokens: int
    logprobs: list[Logprobs]
    """With `prompt_logprobs`, one entry for each prompt token after the first."""


class EngineOutputs(Struct, array_like=True, tag=True):
    """The output of one iteration. `stats` is None for an update between iterations."""

    stats: dict[str, Any] | None
    diffs: list[ChoiceDiff]
    prefills: list[PrefillResult] = []


class RequestFailed(Struct, array_like=True, tag=True):
    request_id: int
    message: str
    param: str | None
    http_status: int


type InputMessage = list[AddRequest | AbortRequest]
"""From the front end. The requests of one message start in the same iteration."""
type OutputMessage = EngineOutputs | RequestFailed
