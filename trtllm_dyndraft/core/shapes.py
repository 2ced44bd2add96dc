"""Decode step shapes, the batch sizes that get a CUDA graph, and the padded-shape lookup."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from trtllm_dyndraft.config.engine import CudaGraphConfig
from trtllm_dyndraft.config.speculative import MAX_TREE_NODES

MAX_BEAM_WIDTH = 8
MAX_DRAFT_TOPK = 4


class BatchDescriptor(NamedTuple):
    """The values that fix the tensor sizes of a decode step: the key of its CUDA graph."""

    batch_size: int
    draft_len: int
    """The depth of the drafter's chain or tree."""
    num_tokens: int | None = None
    """The token budget. None gives every request a chain of `draft_len` tokens."""

    @property
    def num_target_tokens(self) -> int:
        """The number of tokens in the target's forward pass, padding included."""
        return self.num_tokens or self.batch_size * (self.draft_len + 1)


class ShapeIndex:
    """A set of captured shapes, indexed for the padded-shape lookup."""

    def __init__(self, shapes: Iterable[BatchDescriptor] = ()) -> None:
        # By (draft_len, num_tokens), in ascending batch size.
        self._shapes: dict[tuple[int, int | None], list[BatchDescriptor]] = {}
        self.update(shapes)

    def __iter__(self) -> Iterator[BatchDescriptor]:
        return (shape for shapes in self._shapes.values() for shape in shapes)

    def update(self, shapes: Iterable[BatchDescriptor]) -> None:
        """Add `shapes`, skipping duplicates."""
        for shape in shapes:
            self._shapes[shape[1:]] = sorted({shape, *self._shapes.get(shape[1:], ())})

    def find_padded_shape(self, shape: BatchDescriptor) -> BatchDescriptor | None:
        """Return `shape` at the smallest captured batch size >= its own, or None."""
        shapes = self._shapes.get(shape[1:], ())
        index = bisect_left(shapes, shape)
        return shapes[index] if index < len(shapes) else None


@dataclass(frozen=True)
class BudgetOptions:
    """The sources of candidate tokens for a token budget. Profiles store these fields."""

    per_request: bool
    branches: bool
    max_match_len: int
    """The maximum length of a suffix match's proposal. 0 disables suffix matching."""
    max_nodes: int
    """The maximum number of tree nodes that one request verifies, the root included."""

    @property
    def draft_topk(self) -> int:
        """The number of children of each expanded node."""
        return MAX_DRAFT_TOPK if self.branches else 1

    def get_beam_width(self, shape: BatchDescriptor) -> int:
        """Return the nodes expanded per request and level: a power of two, scaled to the budget."""
        if not self.branches or shape.draft_len < 2:
            return 1
        tokens_per_level = (shape.num_target_tokens / shape.batch_size - 1) / shape.draft_len
        max_width = min(MAX_BEAM_WIDTH, 1.5 * tokens_per_level, MAX_TREE_NODES / shape.draft_len)
        return 1 << (max(int(max_width), 1).bit_length() - 1)


class StepTimer(Protocol):
    """Measures an engine's latency on dummy requests, at warm-up."""

    def measure_step_ms(self, shape: BatchDescriptor, context_len: int) -> float:
        """Time one full decode step in which each request has `context_len` cached tokens."""

    def measure_draft_prefill_ms(self, num_tokens: int) -> float:
        """Time writing the drafter's KV for `num_tokens` pending hidden states."""


def get_graph_batch_sizes(
    config: CudaGraphConfig, max_batch_size: int, schedule_keys: Iterable[int] | None = None
) -> list[int]:
    """Return the batch sizes to capture.

    `schedule_keys` is None for a fixed length. Any schedule enables padding, and its keys are
    captured too, so that a padded batch stays in its own tier.
    """
    max_size = min(
        max(config.batch_sizes or [config.max_batch_size or max_batch_size]), max_batch_size
    )
    if config.batch_sizes:
        sizes = config.batch_sizes
    elif config.enable_padding or schedule_keys is not None:
        sizes = [1, 2, 4, *range(8, 129, 8), *range(192, max_size, 64)]
    else:
        sizes = [*range(1, 33), *(1 << power for power in range(6, max_size.bit_length()))]
    return sorted(size for size in {*sizes, *(schedule_keys or ()), max_size} if size <= max_size)
