"""Synthetic acceptance at configured rates, for benchmarks on random weights."""

from __future__ import annotations

from torch import Tensor

from trtllm_dyndraft.ops.metadata import DraftTree


def sample_synthetic_tokens(
    samples: Tensor,
    tree: DraftTree,
    tokens: Tensor,
    parents: Tensor,
    rank_cdf: Tensor,
    uniforms: Tensor,
    vocab_size: int,
) -> Tensor:
    """Return `samples`, replaced with tokens that accept the candidates at the configured rates.

    `tokens` and `parents` are [requests, columns]: every candidate, verified or not, with siblings
    in rank order. At depth d, the accepted child has the lowest rank r for which
    uniforms[slot, position] < rank_cdf[slot, d, r]. A sample of -1 (NaN logits) is kept.
    """
    group, output = tree.group, samples.clone()
    for request, slot in enumerate(group.slots.tolist()):
        start, length = int(group.query_start[request]), int(group.query_len[request])
        column, token_by_depth = 0, samples.new_zeros(tree.max_depth + 1)
        for depth in range(tree.max_depth + 1 if length else 0):
            children = (parents[request] == column).nonzero()[:, 0].tolist()
            uniform_sample = uniforms[slot, int(group.num_past[request]) + depth]
            rank = int((rank_cdf[slot, depth] <= uniform_sample).sum())
            if rank >= len(children):  # Emit a token that differs from every child.
                child_tokens = tokens[request, children].tolist()
                token = max(int(samples[start]), 0)
                while token in child_tokens:
                    token = (token + 1) % vocab_size
                token_by_depth[depth] = token
                break
            column = children[rank]
            token_by_depth[depth] = tokens[request, column]
        nodes = slice(start, start + length)
        output[nodes] = token_by_depth[tree.depths[nodes]].where(samples[nodes] >= 0, -1)
    return output
