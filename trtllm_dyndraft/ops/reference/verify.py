"""The first and last ops of a decode step: read the request state, and verify the draft tree."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trtllm_dyndraft.ops.decode_step import (
    NUM_CACHED,
    NUM_OUTPUT_COUNTERS,
    DecodeBatch,
    VerifyOutput,
)
from trtllm_dyndraft.ops.metadata import DraftTree


def gather_requests(slots: Tensor, request_state: Tensor, token_table: Tensor) -> DecodeBatch:
    """Return each slot's root token, and the depth to which its request may draft."""
    num_past, last_position, first_draft_position, max_draft_tokens = request_state.numpy()[
        slots.numpy()
    ].T
    max_depth = np.minimum(
        max_draft_tokens * (num_past >= first_draft_position), last_position - num_past - 1
    )
    root_tokens = token_table.numpy()[slots.numpy(), num_past]
    fields = np.stack([num_past, root_tokens, max_depth, max_draft_tokens])
    return DecodeBatch(slots, *torch.from_numpy(fields))


def verify_tree(
    samples: Tensor,
    num_usable: Tensor,
    tree: DraftTree,
    requests: DecodeBatch,
    request_state: Tensor,
    token_table: Tensor,
) -> VerifyOutput:
    """From each root, emit the node's sample and move to the child with that token, if any.

    Only a request's first `num_usable` nodes can be accepted. The emitted tokens are appended to
    `token_table`, and NUM_CACHED is advanced in `request_state`.
    """
    output = VerifyOutput.allocate(tree.tokens, len(requests), tree.max_depth)
    packed_output, paths = output.packed_output.numpy(), output.paths.numpy()
    last_nodes, next_tokens = output.last_accepted_nodes.numpy(), output.next_tokens.numpy()
    cache_index, table = output.accepted_cache_index.numpy(), token_table.numpy()
    edges = list(zip(tree.parents.tolist(), tree.tokens.tolist(), strict=True))
    sampled_tokens, depths, group = samples.tolist(), tree.depths.tolist(), tree.group

    fields = (group.slots, group.query_start, group.query_len, group.num_past, requests.max_depth)
    for request, (slot, start, length, num_past, max_depth, usable_len) in enumerate(
        torch.stack([*fields, num_usable], dim=1).tolist()
    ):
        child_by_edge = {edge: node for node, edge in enumerate(edges[start : start + usable_len])}
        path: list[int] = []
        node = 0 if length else None
        while node is not None:
            depth, token = len(path), sampled_tokens[start + node]
            packed_output[request, NUM_OUTPUT_COUNTERS + depth] = token
            table[slot, num_past + depth + 1] = next_tokens[start + node] = max(token, 0)
            cache_index[start + node], last_nodes[request] = num_past + depth, start + node
            path.append(node)
            node = child_by_edge.get((node, token))
        paths[request, : len(path)] = path
        request_state.numpy()[slot, NUM_CACHED] += len(path)
        packed_output[request, :NUM_OUTPUT_COUNTERS] = (
            len(path),  # NUM_EMITTED
            length - 1 if max_depth > 0 else -1,  # NUM_DRAFTED
            max(depths[start : start + length], default=0),  # MAX_VERIFIED_DEPTH
        )
    return output
