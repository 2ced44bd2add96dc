"""Enumerates the shapes that auto may run for a batch, with and without CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence

from trtllm_dyndraft.core.auto.acceptance import DRAFT_TOKEN_GRID
from trtllm_dyndraft.core.auto.cost_features import TOKEN_BUCKETS
from trtllm_dyndraft.core.policy import EngineCapabilities
from trtllm_dyndraft.core.shapes import BatchDescriptor, ShapeIndex


def get_candidate_shapes(
    capabilities: EngineCapabilities, batch_size: int, *, dense_budgets: bool = False
) -> list[BatchDescriptor]:
    """Return the shapes of exactly `batch_size`, by ascending draft length and budget.

    Budgets come from `TOKEN_BUCKETS`. `dense_budgets` adds those of `DRAFT_TOKEN_GRID`.
    """
    shapes = [
        BatchDescriptor(batch_size, draft_len, num_tokens)
        for draft_len in range(capabilities.min_draft_len, capabilities.max_draft_len + 1)
        for num_tokens in _get_token_budgets(capabilities, batch_size, draft_len, dense_budgets)
    ]
    return [s for s in shapes if s.num_target_tokens <= capabilities.max_num_tokens] or shapes[:1]


def find_candidate_graphs(graphs: ShapeIndex, batch_size: int) -> list[BatchDescriptor]:
    """Return the graphs at the padded size of `batch_size`, by ascending draft length and budget.

    Chains and budgets each have their own padded size, because budgets use fewer batch sizes.
    """
    padded = {graphs.find_padded_shape(BatchDescriptor(batch_size, *s[1:])) for s in graphs}
    shapes = sorted(filter(None, padded), key=lambda shape: -shape.batch_size)
    min_sizes = {bool(shape.num_tokens): shape.batch_size for shape in shapes}
    return sorted(
        (shape for shape in shapes if shape.batch_size == min_sizes[bool(shape.num_tokens)]),
        key=lambda shape: (shape.draft_len, shape.num_tokens or 0),
    )


def _get_token_budgets(
    capabilities: EngineCapabilities, batch_size: int, draft_len: int, dense_budgets: bool
) -> Sequence[int | None]:
    """Return the values of `num_tokens` to consider. None stands for chains."""
    budget, chain_tokens = capabilities.budget, batch_size * (draft_len + 1)
    if budget is None or draft_len == 0:
        return [None]
    num_nodes = budget.max_nodes if budget.branches else 1 + draft_len + budget.max_match_len
    max_tokens = batch_size * min(num_nodes, budget.max_nodes)
    min_tokens = min(batch_size + draft_len if budget.per_request else chain_tokens, max_tokens)
    sizes = {*TOKEN_BUCKETS, min(max_tokens, chain_tokens)}
    if not budget.branches:
        sizes.add(max_tokens)
    if dense_budgets or not budget.per_request:
        sizes.update((batch_size * (1 + DRAFT_TOKEN_GRID)).astype(int).tolist())
    divisor = 1 if budget.per_request else batch_size
    budgets = sorted(n for n in sizes if min_tokens <= n <= max_tokens and n % divisor == 0)
    return [None, *budgets] if capabilities.has_ragged_overhead and batch_size > 2 else budgets
