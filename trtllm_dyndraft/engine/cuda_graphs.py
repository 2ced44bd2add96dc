"""CUDA graph capture and replay, for whole decode steps and for short prefill forward passes."""

from __future__ import annotations

import gc
from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor
from trtllm_dyndraft.spec.verifier import VerifiedDraft

type TargetForward = Callable[[Tensor, AttentionMetadata], tuple[Tensor, Tensor]]

# Token counts. Above 640, GPU time exceeds launch time (8B model, H100).
_PREFILL_GRAPH_SIZES = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640)


class CUDAGraphPool:
    """The memory pool that all graphs share, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._graph: torch.cuda.CUDAGraph | None = None  # under capture
        self._segments: list[Callable[[], None]] = []  # its predecessors, and the calls between

    def capture_graph[T](self, function: Callable[[], T], is_warm: bool = False) -> Callable[[], T]:
        """Return a function that replays `function`. Its result is valid until the next replay."""
        if self._pool is None:  # A CPU runs the padded shapes eagerly.
            return function
        if not is_warm:  # Compilation and cache fills on first use must stay out of the graph.
            function()
        segments: list[Callable[[], None]] = []
        self._segments = segments
        was_gc_enabled = gc.isenabled()
        gc.disable()  # Collecting another engine's graphs here would invalidate the capture.
        with ExitStack() as cleanup:
            if was_gc_enabled:
                cleanup.callback(gc.enable)
            self._begin_segment()
            cleanup.callback(self._end_segment)
            output = function()

        def replay_graph() -> T:
            for run_segment in segments:
                run_segment()
            return output

        replay_graph()  # The first launch uploads the graph.
        return replay_graph

    def call_eagerly(self, function: Callable[[], None]) -> None:
        """Call `function`. Under capture, split the graph here and call it at each replay."""
        if self._graph is None:
            function()
            return
        self._end_segment()
        self._segments.append(function)
        self._begin_segment()

    def _begin_segment(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._graph = graph

    def _end_segment(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.capture_end()
            self._segments.append(graph.replay)


class DecodeCUDAGraphRunner:
    """The graphs of whole steps without prefill. They all read one static input buffer."""

    def __init__(self, pool: CUDAGraphPool, table: RequestTable, limits: EngineLimits) -> None:
        self._pool = pool
        self._inputs = table.request_state.new_zeros(2 * limits.max_batch_size)
        self.graphs: dict[StepDescriptor, Callable[[], VerifiedDraft]] = {}
        self._warm_sizes: set[object] = set()

    def get_inputs(self, step: StepDescriptor) -> Tensor:
        """Return the [2, batch_size] view of the input buffer that the graph of `step` reads."""
        return self._inputs[: 2 * step.shape.batch_size].view(2, -1)

    def capture_graph(self, step: StepDescriptor, function: Callable[[], VerifiedDraft]) -> None:
        shape = step.shape
        # An eager run takes as long as the capture, so skip it unless one of the sizes is new.
        sizes = {
            ("target tokens", shape.num_target_tokens),
            ("draft tokens", shape.batch_size * step.beam_width if shape.draft_len else 0),
            ("draft length", shape.draft_len, step.budget),
        }
        self.graphs[step] = self._pool.capture_graph(function, sizes <= self._warm_sizes)
        self._warm_sizes |= sizes

    def replay_graph(self, step: StepDescriptor, inputs: Tensor) -> VerifiedDraft:
        self._inputs[: inputs.numel()].copy_(inputs.flatten(), non_blocking=True)
        return self.graphs[step]()


class PrefillCUDAGraphRunner:
    """The graphs of the target's forward pass alone, for steps with a short prefill.

    Such a step has no fixed shape, and launching its kernels takes longer than running them. Trees
    and prompt chunks form one padded query group, in which a chunk's masks are all ones (causal).
    """

    def __init__(self, pool: CUDAGraphPool, table: RequestTable, limits: EngineLimits) -> None:
        self._pool, self._page_table = pool, table.page_table
        sizes, max_size = _PREFILL_GRAPH_SIZES, _PREFILL_GRAPH_SIZES[-1]
        self._sizes = sizes[: bisect_right(sizes, limits.max_num_tokens) + 1]
        self._padding = table.request_state.new_tensor([[0], [table.padding_slot], [0], [-1]])
        self._tokens = self._padding.repeat(1, max_size)  # tokens, slots, positions, cache_index
        # A request's last chunk and its root are two entries.
        self._requests = table.request_state.new_zeros(4, min(max_size, 2 * limits.max_batch_size))
        self._masks = table.page_table.new_zeros(max_size, 2)
        self.graphs: dict[int, Callable[[], tuple[Tensor, Tensor]]] = {}

    def capture_graphs(self, forward: TargetForward) -> None:
        for size in reversed(self._sizes):
            self.graphs[size] = self._pool.capture_graph(partial(self._run_padded, forward, size))

    def find_graph(self, num_tokens: int) -> TargetForward | None:
        """Return a forward function that replays the smallest graph for `num_tokens`, if any."""
        sizes = [size for size in self.graphs if size >= num_tokens]
        return partial(self._replay_graph, min(sizes)) if sizes else None

    def _run_padded(self, forward: TargetForward, size: int) -> tuple[Tensor, Tensor]:
        request_slots, query_start, query_len, num_past = self._requests[:, :size]
        group = QueryGroup(
            request_slots, query_start, query_len, num_past, size, self._masks[:size]
        )
        tokens, slots, positions, cache_index = self._tokens[:, :size]
        metadata = AttentionMetadata(self._page_table, slots, positions, cache_index, (group,))
        return forward(tokens, metadata)

    def _replay_graph(
        self, size: int, tokens: Tensor, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor]:
        num_tokens, tree_masks = len(tokens), metadata.groups[0].masks
        assert tree_masks is not None
        self._tokens[:] = self._padding
        self._tokens[:, :num_tokens] = torch.stack(
            [tokens, metadata.slots, metadata.positions, metadata.cache_index]
        )
        groups = [
            torch.stack([group.slots, group.query_start, group.query_len, group.num_past])
            for group in metadata.groups
        ]
        self._requests.zero_()
        self._requests[:, : sum(group.shape[1] for group in groups)] = torch.cat(groups, 1)
        self._masks.fill_(-1)
        self._masks[: len(tree_masks), : tree_masks.shape[1]] = tree_masks[:, :2]
        hidden, aux_hidden_states = self.graphs[size]()
        return hidden[:num_tokens], aux_hidden_states[:num_tokens]
