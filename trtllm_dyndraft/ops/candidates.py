"""The candidate draft tokens of a step, and the calibration model that scores them.

A candidate's conditional acceptance probability c is the probability that it is accepted, given
that its parent is accepted and its higher-ranked siblings are not:

    c = MAX_CONDITIONAL_PROB * sigmoid(bin_weight + global_bias + request_bias_scale * request_bias)
    acceptance_prob = parent's acceptance_prob * c * product(1 - c of each higher-ranked sibling)

A drafter's token is binned by rank, depth and draft probability. An n-gram token is binned by
match length and by its rank in the drafter's top-k. The bias terms apply to rank 0 and to n-gram
tokens. `request_bias` is a noisy estimate, so its scale is learned too, and falls to 0 when all
requests are alike. `global_bias` adapts faster than the bins, so a change of traffic also moves
the bins that get no samples.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trtllm_dyndraft.core.shapes import MAX_DRAFT_TOPK
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.ops.metadata import DraftTree, QueryGroup

NUM_DEPTH_BINS = 3
NUM_CONFIDENCE_BINS = 10
NUM_LENGTH_BINS = 12  # two for each doubling of the match length
CERTAIN_MATCH_LENGTH = 64  # in the last length bin
# In place of a match length: the first token is binned at length 1, and the rest as certain.
TENTATIVE_MATCH_LENGTH = -1
# The rank of an n-gram token in the drafter's top-k.
RANK_UNKNOWN, RANK_FIRST, RANK_LOWER, RANK_ABSENT, NUM_RANK_BINS = range(5)

# The layout of `Calibration.weights`. The drafter's bins come first. Each bias term is a pair:
# for the drafter's rank-0 tokens, and for n-gram tokens. `request_bias` has one pair per slot.
MATCH_BINS_OFFSET = MAX_DRAFT_TOPK * NUM_DEPTH_BINS * NUM_CONFIDENCE_BINS
GLOBAL_BIAS_OFFSET = MATCH_BINS_OFFSET + NUM_RANK_BINS * NUM_LENGTH_BINS
REQUEST_BIAS_SCALE_OFFSET = GLOBAL_BIAS_OFFSET + 2
REQUEST_BIAS_OFFSET = REQUEST_BIAS_SCALE_OFFSET + 2

MAX_CONDITIONAL_PROB = 0.995  # below 1, so that a parent always ranks above its children
MIN_ACCEPTANCE_PROB = 1e-6  # a less probable candidate is never verified


@dataclass(slots=True)
class Calibration:
    """An online logistic regression. Fields are [REQUEST_BIAS_OFFSET + 2 * slots] float32."""

    weights: Tensor
    hessian_diag: Tensor  # accumulated over steps; its inverse is the learning rate
    max_hessian_diag: Tensor  # bounds the learning rate from below, so that old samples decay
    accumulators: Tensor  # [2, ...] the kernels' gradient and Hessian sums; zero between steps


@dataclass(slots=True)
class Candidates:
    """Each request's candidate tree. Every tensor is [requests, columns].

    Column 0 is the root. The next `match_len` columns are the n-gram chain. Each draft step then
    has `beam_width * draft_topk` columns, in which siblings are adjacent and in rank order.
    """

    tokens: Tensor
    parents: Tensor  # a column index; -1 for the root and for empty columns
    depths: Tensor
    bins: Tensor  # an index into `Calibration.weights`; -1 for the root and for empty columns
    conditional_acceptance_probs: Tensor  # float32
    acceptance_probs: Tensor  # float32; 0 for a column that must not be verified
    match_len: int
    beam_width: int
    draft_topk: int

    @classmethod
    def empty(
        cls, slots: Tensor, match_len: int, num_draft_steps: int, beam_width: int, draft_topk: int
    ) -> Self:
        shape = (len(slots), 1 + match_len + num_draft_steps * beam_width * draft_topk)
        tokens, parents, depths, bins = slots.new_empty((4, *shape))
        conditional_probs, probs = slots.new_empty((2, *shape), dtype=torch.float32)
        return cls(
            tokens,
            parents,
            depths,
            bins,
            conditional_probs,
            probs,
            match_len,
            beam_width,
            draft_topk,
        )

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            self.tokens,
            self.parents,
            self.depths,
            self.bins,
            self.conditional_acceptance_probs,
            self.acceptance_probs,
        )

    @property
    def num_columns(self) -> int:
        return self.tokens.shape[1]

    @property
    def num_draft_steps(self) -> int:
        return (self.num_columns - self.get_first_column(0)) // (self.beam_width * self.draft_topk)

    def get_first_column(self, draft_step: int) -> int:
        return 1 + self.match_len + draft_step * self.beam_width * self.draft_topk


class Beam(NamedTuple):
    """The candidates that one draft step expands. Every field is [requests * beam_width]."""

    columns: Tensor  # -1 for an empty entry
    tokens: Tensor
    parent_indices: Tensor  # the parent's index in the previous beam; the slot in the first beam
    masks: Tensor  # bit (draft_step * beam_width + index) is set for the entry and its ancestors

    @classmethod
    def empty(cls, slots: Tensor, beam_width: int) -> Self:
        return cls(*slots.new_empty((4, len(slots) * beam_width)))


def build_draft_tree(
    node_fields: Tensor,
    query_start: Tensor,
    query_len: Tensor,
    candidates: Candidates,
    requests: DecodeBatch,
    max_nodes: int,
) -> tuple[DraftTree, Tensor]:
    """Return the [8, nodes] `node_fields` as a `DraftTree`, and each node's candidate column."""
    tokens, parents, depths, slots, positions, cache_index, columns, masks = node_fields
    mask_words = masks.view(torch.int32).view(-1, 2)
    max_query_len = min(max_nodes, len(tokens))
    group = QueryGroup(
        requests.slots, query_start, query_len, requests.num_past, max_query_len, mask_words
    )
    max_depth = max(candidates.match_len, candidates.num_draft_steps)
    tree = DraftTree(group, tokens, parents, depths, slots, positions, cache_index, max_depth)
    return tree, columns
