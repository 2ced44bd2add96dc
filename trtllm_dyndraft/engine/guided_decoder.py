"""The host's work in a step that has requests with `guided_decoding`."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask_par, get_bitmask_shape
from torch import Tensor

from trtllm_dyndraft.config.speculative import MAX_TREE_NODES
from trtllm_dyndraft.engine.device import DeviceTimer
from trtllm_dyndraft.engine.limits import EngineLimits
from trtllm_dyndraft.engine.request import Request, RequestAllocation
from trtllm_dyndraft.engine.scheduler import RunningRequest
from trtllm_dyndraft.ops.bitmask import apply_token_bitmask
from trtllm_dyndraft.ops.decode_step import NUM_EMITTED, NUM_OUTPUT_COUNTERS
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.ops.transfer import copy_to_device
from trtllm_dyndraft.sampling.grammar import GrammarMatcher
from trtllm_dyndraft.spec.grammar_drafter import GrammarDrafter, GrammarProposals
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor

# Proposals need the previous step's tokens, so the device idles while the host computes them.
MAX_PROPOSING_REQUESTS = 16


class _GuidedRow(NamedTuple):
    batch_index: int
    request: Request
    allocation: RequestAllocation
    matcher: GrammarMatcher


class _LaunchedStep(NamedTuple):
    rows: list[_GuidedRow]
    roots: list[tuple[int, int]]  # for each row, its matcher's position and last token
    timer: DeviceTimer
    packed_output: Tensor


class GuidedDecoder:
    """A guided step calls these methods in order of definition.

    It waits for the previous step's tokens and for its own draft tree. The host computes the masks
    during the target's forward pass.
    """

    def __init__(self, limits: EngineLimits, device: torch.device) -> None:
        self._device, self._drafter = device, GrammarDrafter()
        shape = (limits.max_batch_size, 1 + max(MAX_TREE_NODES, limits.max_draft_len))
        self._proposals = torch.full(shape, -1, device=device)  # CUDA graphs read it.
        self._rows: list[_GuidedRow] = []  # of the step being launched
        self._previous_step: _LaunchedStep | None = None

    def prepare_step(self, decoding: list[RunningRequest], step: StepDescriptor) -> None:
        """Select the requests that have a grammar, and upload their proposals."""
        self._rows = [
            _GuidedRow(index, request, allocation, request.grammar_matcher)
            for index, (request, allocation) in enumerate(decoding)
            if request.grammar_matcher
        ]
        if not step.shape.draft_len:
            return
        proposals = np.full((step.shape.batch_size, self._proposals.shape[1]), -1)
        if len(self._rows) <= MAX_PROPOSING_REQUESTS:
            self._accept_previous_tokens()
            max_len = step.max_emitted_tokens - 1
            # Only a token budget can rank a tentative proposal against the drafter's tokens.
            allow_tentative = bool(step.budget and step.budget.max_match_len)
            for row in self._rows:
                values = self._drafter.propose_tokens(row.matcher, max_len, allow_tentative)
                proposals[row.batch_index, : len(values)] = values
        self._proposals[: len(proposals)] = copy_to_device(proposals, self._device)

    def get_proposals(self, step: StepDescriptor) -> GrammarProposals:
        return GrammarProposals(self._proposals[: step.shape.batch_size])

    def download_tree(self, tree: DraftTree) -> None:
        """Start to copy `tree` to the host."""
        self._download_timer = DeviceTimer(self._device)
        fields = (tree.group.query_start, tree.group.query_len, tree.tokens, tree.parents)
        packed = torch.cat(fields).to("cpu", non_blocking=True)
        self._host_tree = packed.split([len(field) for field in fields])
        self._download_timer.stop()

    def mask_logits(self, logits: Tensor) -> None:
        """Set the forbidden tokens to -inf, at every node that the grammars can reach."""
        self._accept_previous_tokens()
        self._download_timer.wait_elapsed_ms()
        shape = get_bitmask_shape(*logits.shape)
        bitmask = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
        if nodes := self._fill_bitmask(bitmask.numpy()):
            device_bitmask = bitmask[: len(nodes)].to(self._device, non_blocking=True)
            apply_token_bitmask(
                logits, device_bitmask, copy_to_device(np.array(nodes), self._device)
            )

    def record_output(self, timer: DeviceTimer, packed_output: Tensor) -> None:
        """Keep the step's host output, which with overlap the next step needs before the engine."""
        roots = [(row.matcher.position, row.matcher.last_token) for row in self._rows]
        self._previous_step, self._rows = _LaunchedStep(self._rows, roots, timer, packed_output), []

    @functools.cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()

    def _accept_previous_tokens(self) -> None:
        if self._previous_step is None:
            return
        (rows, roots, timer, packed_output), self._previous_step = self._previous_step, None
        timer.wait_elapsed_ms()
        outputs = packed_output.tolist()
        for row, (position, root_token) in zip(rows, roots, strict=True):
            output = outputs[row.batch_index]
            tokens = output[NUM_OUTPUT_COUNTERS : NUM_OUTPUT_COUNTERS + output[NUM_EMITTED]]
            # A preempted request drops its tokens in flight, and -1 marks NaN logits.
            if row.request.allocation is row.allocation and -1 not in tokens:
                row.matcher.accept_tokens(position, tokens)
                self._drafter.count_bigrams(row.matcher, [root_token, *tokens])

    def _fill_bitmask(self, bitmask: np.ndarray) -> list[int]:
        """Walk all trees in lockstep, so that masks compute in parallel. Return each row's node."""
        starts, lengths, tokens, parents = (field.tolist() for field in self._host_tree)
        walks = []  # a parser, its walk, the packed index of its root, and its current node
        for row in self._rows:
            start = starts[row.batch_index]
            if (end := start + lengths[row.batch_index]) > start:
                walk = row.matcher.walk_tree(tokens[start:end], parents[start:end])
                walks.append((row.matcher.parser, walk, start, next(walk)))
        nodes: list[int] = []
        while walks:
            targets = [(parser, index) for index, (parser, *_) in enumerate(walks, len(nodes))]
            fill_next_token_bitmask_par(self._executor, targets, bitmask)
            unfinished = []
            for parser, walk, start, node in walks:
                words = bitmask[len(nodes)]
                nodes.append(start + node)
                try:
                    unfinished.append((parser, walk, start, walk.send(words)))
                except StopIteration:
                    continue
            walks = unfinished
        return nodes
