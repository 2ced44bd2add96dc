"""Keeps TensorRT-LLM's KV allocation and draft probabilities correct when the length changes.

One length sets both the tokens that a step verifies and those that it drafts for the next step.
After a rise, a request has fewer draft tokens than the step verifies, and token 0 pads them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from trtllm_dyndraft.trtllm.modes import count_target_tokens
from trtllm_dyndraft.trtllm.versions import UnsupportedError


class DraftResizer:
    def __init__(self, model_engine: Any, *, is_last_stage: bool) -> None:
        spec_config = model_engine.spec_config
        self._max_width = count_target_tokens(spec_config, spec_config.max_draft_len) - 1
        self._has_rejection = getattr(spec_config, "use_rejection_sampling", False)
        self._padded_slots: dict[int, list[int]] = defaultdict(list)
        """The slots of this step's padded requests, by their number of real draft tokens."""
        if self._has_rejection and is_last_stage:
            _validate_draft_vocab(model_engine.model)

    def reserve_max_width(self, requests: Iterable[Any]) -> None:
        """Make the scheduler, which runs before the length is chosen, allow for any length."""
        for request in requests:
            if request.is_generation_in_progress_state:
                padding = [0] * (self._max_width - len(request.py_draft_tokens))
                request.draft_tokens = request.py_draft_tokens = request.py_draft_tokens + padding

    def fit_kv_cache(
        self, kv_cache_manager: Any, requests: Iterable[Any], num_drafts: Mapping[int, int]
    ) -> None:
        """Reallocate for the chosen length, by which KV cache manager V2 rewinds after the step."""
        if hasattr(kv_cache_manager, "try_allocate_generation"):
            for request in requests:
                # A disaggregated request's first allocation is by the context server's length.
                may_be_first_step = num_drafts.get(request.py_request_id) == 0
                if may_be_first_step or len(request.py_draft_tokens) < self._max_width:
                    kv_cache_manager.revert_allocate_generation(request)
                    if not kv_cache_manager.try_allocate_generation(request):
                        raise RuntimeError(f"request {request.py_request_id} lost its KV cache")

    def find_padding(
        self, requests: Iterable[Any], num_drafts: Mapping[int, int], draft_len: int
    ) -> None:
        """Find the requests that have under `draft_len` tokens with draft probabilities."""
        self._padded_slots.clear()
        for request in requests if self._has_rejection else ():
            if (count := num_drafts.get(request.py_request_id, draft_len)) < draft_len:
                self._padded_slots[count].append(request.py_seq_slot)
                # A disaggregated request arrives with draft tokens, but without probabilities.
                request.py_draft_tokens[count:] = [0] * len(request.py_draft_tokens[count:])

    def write_padding_probs(self, draft_probs: Any, draft_len: int) -> None:
        """Give padding its true proposal distribution, one-hot at token 0.

        Rejection sampling is exact only if each draft token was sampled from its row of
        `draft_probs` [slots, max_draft_len, vocabulary]. TensorRT-LLM leaves stale rows after a
        rise, and with overlap it overwrites valid rows one step after length 0.
        """
        while self._padded_slots:
            count, slots = self._padded_slots.popitem()
            for slot in slots:  # Indexing a CUDA tensor with a list synchronizes with the host.
                draft_probs[slot, count:draft_len] = 0.0
                draft_probs[slot, count:draft_len, 0] = 1.0


def _validate_draft_vocab(model: Any) -> None:
    offsets = getattr(getattr(model, "spec_worker", None), "_d2t", None)
    if offsets is not None and int(offsets[0]) != 0:
        raise UnsupportedError(
            "use_rejection_sampling needs a fixed draft length with this drafter: its vocabulary "
            f"starts at token {int(offsets[0])}, so it has no probability for padding token 0"
        )
