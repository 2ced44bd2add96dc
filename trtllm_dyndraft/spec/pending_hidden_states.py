"""Hidden states whose drafter KV is not written yet: of prompts, and of steps at draft length 0."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.transfer import copy_to_device

_NO_SLOT = -1


@dataclass(slots=True)
class PendingBatch:
    """The pending entries, grouped by request and in position order within a request."""

    aux_hidden_states: Tensor  # [entries, aux_hidden_size]
    slots: Tensor  # [entries]
    positions: Tensor  # [entries] -1 if the request had already finished
    counts: np.ndarray  # [requests] entries per request, on the host
    last_indices: Tensor  # [requests] the index of each request's last entry


class PendingHiddenStates:
    """An append-only buffer. The host assigns entries to slots, and the device fills them in.

    Padding tokens are written to the extra entry at index `capacity`.
    """

    def __init__(
        self, capacity: int, aux_hidden_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._states = torch.empty(capacity + 1, aux_hidden_size, dtype=dtype, device=device)
        self._positions = torch.zeros(capacity + 1, dtype=torch.int64, device=device)
        self._slots = np.full(capacity, _NO_SLOT)
        self._end = 0  # the number of entries reserved, discarded ones included
        self.num_entries = 0

    def has_capacity(self, num_entries: int) -> bool:
        return self._end + num_entries <= len(self._slots)

    def reserve_entries(self, slots: np.ndarray) -> np.ndarray:
        """Return the index of one new entry for each element of `slots`."""
        indices = np.arange(self._end, self._end + len(slots))
        self._slots[indices] = slots
        self._end += len(slots)
        self.num_entries += len(slots)
        return indices

    def write_entries(self, indices: Tensor, aux_hidden_states: Tensor, positions: Tensor) -> None:
        self._states.index_copy_(0, indices, aux_hidden_states)
        self._positions.index_copy_(0, indices, positions)

    def discard_entries(self, slot: int) -> None:
        """Drop the entries of a released request, whose pages may be given to another one."""
        (indices,) = (self._slots[: self._end] == slot).nonzero()
        self._slots[indices] = _NO_SLOT
        self.num_entries -= len(indices)
        if not self.num_entries:
            self._end = 0

    def take_entries(self) -> PendingBatch:
        """Remove and return all entries."""
        num_discarded = self._end - self.num_entries  # `_NO_SLOT` sorts first
        order = np.argsort(self._slots[: self._end], kind="stable")[num_discarded:]
        sorted_slots = self._slots[order]
        counts = np.unique(sorted_slots, return_counts=True)[1]
        self._end = self.num_entries = 0
        indices, slots, last_indices = copy_to_device(
            np.concatenate([order, sorted_slots, counts.cumsum() - 1]), self._positions.device
        ).split([len(order), len(order), len(counts)])
        return PendingBatch(
            self._states[indices], slots, self._positions[indices], counts, last_indices
        )
