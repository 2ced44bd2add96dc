"""N-gram drafting: prompt lookup in a request's own tokens."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.decode_step import DecodeBatch


def find_ngram_match(
    token_table: Tensor,
    requests: DecodeBatch,
    num_tokens: int,
    min_len: int,
    max_len: int,
    use_oldest: bool,
) -> tuple[Tensor, Tensor]:
    """Find the longest earlier occurrence of each request's suffix, up to `max_len` tokens.

    Return the [requests, num_tokens] continuations and the [requests] match lengths. Both are 0
    for a match shorter than `min_len`. `use_oldest` breaks ties by the oldest occurrence instead
    of the newest. A continuation that reaches the end of the sequence repeats periodically.
    """
    tokens = np.zeros((len(requests), num_tokens), np.int64)
    lengths = np.zeros(len(requests), np.int64)
    slots, root_positions = requests.slots.tolist(), requests.num_past.tolist()
    for request in np.flatnonzero(requests.max_depth.numpy() > 0):
        root = root_positions[request]
        sequence = token_table.numpy()[slots[request], : root + 1]
        ends, length = np.flatnonzero(sequence[:root] == sequence[root]), 1
        while len(ends) and length < max_len:
            longer_ends = ends[ends >= length]
            longer_ends = longer_ends[sequence[longer_ends - length] == sequence[root - length]]
            if not len(longer_ends):
                break
            ends, length = longer_ends, length + 1
        if len(ends) and length >= min_len:
            end = ends[0 if use_oldest else -1]
            tokens[request] = sequence[end + 1 + np.arange(num_tokens) % (root - end)]
            lengths[request] = length
    return torch.from_numpy(tokens), torch.from_numpy(lengths)
