"""The device tables that hold each running request's tokens, pages and position."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.decode_step import NUM_CACHED, NUM_STATE_COLUMNS
from trtllm_dyndraft.ops.transfer import copy_to_device


class RequestTable:
    """A request keeps one slot, a row of every table, for as long as it runs.

    The last slot pads batches: its all-zero state describes a finished request.
    """

    def __init__(self, num_slots: int, max_seq_len: int, max_pages: int, device: torch.device):
        self.device, self.num_slots, self.padding_slot = device, num_slots, num_slots - 1
        self.tokens = torch.zeros(num_slots, max_seq_len + 1, dtype=torch.int32, device=device)
        self.page_table = torch.zeros(num_slots, max_pages, dtype=torch.int32, device=device)
        self.request_state = torch.zeros(
            num_slots, NUM_STATE_COLUMNS, dtype=torch.int64, device=device
        )

    @property
    def num_cached(self) -> Tensor:
        """[slots] The number of tokens in the target's KV cache."""
        return self.request_state[:, NUM_CACHED]

    def add_requests(self, slots: Tensor, token_ids: list[list[int]], states: np.ndarray) -> None:
        """Write the tokens and the [requests, NUM_STATE_COLUMNS] `states`, and unmap all pages."""
        lengths = [len(ids) for ids in token_ids]
        columns = [
            np.repeat(np.arange(len(lengths)), lengths),
            np.concatenate([np.arange(length) for length in lengths]),
            np.concatenate(token_ids),
        ]
        request_indices, positions, tokens = copy_to_device(np.stack(columns), self.device)
        self.tokens[slots[request_indices], positions] = tokens.int()
        self.request_state[slots] = copy_to_device(states, self.device)
        self.page_table.index_fill_(0, slots, 0)

    def map_pages(self, updates: list[tuple[int, int, int]]) -> None:
        """Write (slot, page index, page) entries to the page table."""
        slots, page_indices, pages = copy_to_device(np.array(updates).T, self.device)
        self.page_table[slots, page_indices] = pages.int()
