"""Builds the trees that the sampling tests verify."""

import numpy as np
import torch

from trtllm_dyndraft.ops.metadata import DraftTree, QueryGroup


def pack_trees(
    slots, num_past, lengths, tokens, parents, depths, padding=0, padding_slot=0, device="cpu"
):
    """Build a `DraftTree` with `padding` padding nodes at its end.

    `slots`, `num_past` and `lengths` are [requests]. `tokens`, `parents` and `depths` are [nodes].
    """
    slots, num_past, lengths = (np.array(column, np.int64) for column in (slots, num_past, lengths))
    starts = lengths.cumsum() - lengths
    node_num_past = num_past.repeat(lengths)
    node_indices = np.arange(lengths.sum()) - starts.repeat(lengths)

    def to_tensor(values, fill=None):
        values = values if fill is None else np.append(values, [fill] * padding)
        return torch.tensor(values, dtype=torch.int64, device=device)

    return DraftTree(
        QueryGroup(*map(to_tensor, (slots, starts, lengths, num_past)), int(lengths.max())),
        tokens=to_tensor(tokens, 0),
        parents=to_tensor(parents, -1),
        depths=to_tensor(depths, 0),
        slots=to_tensor(slots.repeat(lengths), padding_slot),
        positions=to_tensor(node_num_past + depths, 0),
        cache_index=to_tensor(node_num_past + node_indices, -1),
        max_depth=int(max(depths)),
    )


def pack_chains(slots, num_past, tokens, lengths=None, **options):
    """Build a chain from each row of `tokens`, truncated to `lengths`. Column 0 is the root."""
    tokens = np.array(tokens)
    lengths = np.full(len(tokens), tokens.shape[1]) if lengths is None else np.array(lengths)
    request, depths = np.nonzero(np.arange(tokens.shape[1]) < lengths[:, None])
    return pack_trees(
        slots, num_past, lengths, tokens[request, depths], depths - 1, depths, **options
    )
