"""The (batch size, draft length) shapes that get a CUDA graph, and padding up to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from trtllm_dyndraft.core.shapes import BatchDescriptor, ShapeIndex

type GraphShape = tuple[int, int]


class GraphShapes:
    """The extension's shapes, and TensorRT-LLM's once it lists them."""

    def __init__(
        self, max_draft_len: int, max_num_tokens: int, get_tokens_per_step: Callable[[int], int]
    ) -> None:
        self.max_draft_len, self.get_tokens_per_step = max_draft_len, get_tokens_per_step
        self.draft_len = max_draft_len
        """The length of the step that is being padded."""
        self._max_num_tokens = max_num_tokens
        self._index = ShapeIndex()

    def add_shapes(self, shapes: Iterable[GraphShape]) -> list[GraphShape]:
        """Add those that fit. Return all, largest first, as the shared workspace requires."""
        clamped = [(size, min(draft_len, self.max_draft_len)) for size, draft_len in shapes]
        self._index.update(
            BatchDescriptor(size, draft_len)
            for size, draft_len in clamped
            if size * self.get_tokens_per_step(draft_len) <= self._max_num_tokens
        )
        return sorted((shape[:2] for shape in self._index), reverse=True)

    def round_up_batch_size(self, batch_size: int) -> int:
        """Return the smallest captured batch size at `self.draft_len` that fits, or else 0."""
        shape = self._index.find_padded_shape(BatchDescriptor(batch_size, self.draft_len))
        return shape.batch_size if shape else 0


def list_doubling_shapes(batch_sizes: Sequence[int], draft_lens: Iterable[int]) -> list[GraphShape]:
    """Return each length at batch sizes that double, so that every batch has every length."""
    sizes: list[int] = []
    for size in sorted(batch_sizes, reverse=True):
        if not sizes or 2 * size <= sizes[-1]:
            sizes.append(size)
    return [(size, draft_len) for draft_len in draft_lens for size in sizes]
