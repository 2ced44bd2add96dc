"""Applies a grammar's token masks to the target's logits, on any device."""

from __future__ import annotations

import torch
from torch import Tensor

_MAX_CHUNK_ROWS = 256  # bounds the temporaries


def apply_token_bitmask(logits: Tensor, bitmask: Tensor, nodes: Tensor) -> None:
    """Set `logits[nodes[row], token]` to -inf where bit `token` of `bitmask[row]` is 0.

    `bitmask` is [rows, ceil(vocab_size / 32)] int32, with the least significant bit first.
    """
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    for words, rows in zip(
        bitmask.split(_MAX_CHUNK_ROWS), nodes.split(_MAX_CHUNK_ROWS), strict=True
    ):
        is_forbidden = (words.view(torch.uint8)[..., None] & bits).flatten(1) == 0
        masked = logits.index_select(0, rows)
        masked.masked_fill_(is_forbidden[:, : logits.shape[1]], -torch.inf)
        logits.index_copy_(0, rows, masked)
