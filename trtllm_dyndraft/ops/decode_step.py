"""The input and output tensors of a decode step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from torch import Tensor

# The columns of the [slots, NUM_STATE_COLUMNS] `request_state` table.
NUM_CACHED = 0  # the number of tokens in the target's KV cache, which is the root's position
LAST_POSITION = 1  # the position of the last token that the request may emit
FIRST_DRAFT_POSITION = 2  # at a lower root position, the drafter has not prefilled the prompt yet
MAX_DRAFT_TOKENS = 3  # `SamplingParams.max_draft_len`
NUM_STATE_COLUMNS = 4

# The leading columns of `VerifyOutput.packed_output`. The emitted tokens follow them.
NUM_EMITTED = 0
NUM_DRAFTED = 1  # -1 for a request that was not allowed to draft
MAX_VERIFIED_DEPTH = 2
NUM_OUTPUT_COUNTERS = 3


@dataclass(slots=True)
class DecodeBatch:
    """The decoding requests of one step. Every field is [requests]."""

    slots: Tensor
    num_past: Tensor  # the number of tokens in the target's KV cache
    root_tokens: Tensor  # the last emitted token
    max_depth: Tensor  # -1 for padding, and for a request that finished in the previous step
    max_draft_tokens: Tensor

    def __len__(self) -> int:
        return len(self.slots)


@dataclass(slots=True)
class VerifyOutput:
    """The accepted path through each request's draft tree, and the emitted tokens."""

    packed_output: Tensor  # [requests, NUM_OUTPUT_COUNTERS + max_depth + 1] copied to the host
    paths: Tensor  # [requests, max_depth + 1] node indices relative to the root, padded with -1
    last_accepted_nodes: Tensor  # [requests] the packed index of each path's last node
    next_tokens: Tensor  # [nodes] the token that follows an accepted node; else 0
    accepted_cache_index: Tensor  # [nodes] the position of an accepted node; else -1

    @property
    def emitted_tokens(self) -> Tensor:
        """[requests, max_depth + 1], padded with -1. A -1 within NUM_EMITTED marks NaN logits."""
        return self.packed_output[:, NUM_OUTPUT_COUNTERS:]

    @classmethod
    def allocate(cls, tokens: Tensor, num_requests: int, max_depth: int) -> Self:
        """Return an output with no accepted node, for a tree of [nodes] `tokens`."""
        path_len, num_nodes = max_depth + 1, len(tokens)
        # Fields with the same initial value share one allocation, which saves kernel launches.
        sizes = [
            num_requests * (NUM_OUTPUT_COUNTERS + path_len),
            num_requests * path_len,
            num_nodes,
        ]
        packed_output, paths, cache_index = tokens.new_full((sum(sizes),), -1).split(sizes)
        last_nodes, next_tokens = tokens.new_zeros(num_requests + num_nodes).split(
            [num_requests, num_nodes]
        )
        return cls(
            packed_output.view(num_requests, -1),
            paths.view(num_requests, -1),
            last_nodes,
            next_tokens,
            cache_index,
        )
