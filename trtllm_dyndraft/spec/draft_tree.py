"""One step's draft under construction: a chain per request, or trees under a token budget."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.core.policy import NUM_PROB_BINS
from trtllm_dyndraft.ops.candidates import Beam, Calibration, Candidates
from trtllm_dyndraft.ops.chains import ChainLayoutCache
from trtllm_dyndraft.ops.decode_step import DecodeBatch, VerifyOutput
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.sampling.sampler import Sampler
from trtllm_dyndraft.spec.calibration import Calibrator
from trtllm_dyndraft.spec.grammar_drafter import GrammarProposals
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor

type NGramMatch = tuple[Tensor, Tensor]
"""The [requests, length] proposed tokens, and the [requests] matched n-gram sizes (0: no match)."""

# Under a token budget, the shortest suffix that counts as a match and the longest one measured.
_SUFFIX_NGRAM_SIZES = (2, 32)


class Draft(ABC):
    """A drafter calls `add_level` once per depth, with logits for the tokens of `frontier`."""

    beam_width = 1  # frontier tokens per request
    draft_topk = 1  # children per frontier token
    has_branches = False  # whether an accepted path can skip nodes
    frontier: Tensor  # [requests * beam_width] the tokens that the next level continues
    # [requests * beam_width] each parent's index in the previous frontier; at first, the slot
    parent_indices: Tensor | None = None
    masks: Tensor | None = None  # [requests * beam_width, 2] ancestors among all frontiers
    acceptance_histogram: Tensor | None = None  # becomes `Outcome.acceptance_probs`
    proposals: GrammarProposals | None = None  # they replace the drafter's samples

    def __init__(
        self, requests: DecodeBatch, draft_len: int, sampler: Sampler, token_ids: Tensor | None
    ) -> None:
        self.requests, self.draft_len = requests, draft_len
        self._sampler, self.token_ids = sampler, token_ids
        self.logits: list[Tensor] = []  # per level, [requests * beam_width, draft vocabulary]
        self.probs: list[Tensor] = []  # per level, [requests * beam_width, draft_topk]

    def add_level(self, logits: Tensor, slots: Tensor, positions: Tensor) -> None:
        """Sample the children of the frontier, whose tokens are at the target's `positions`."""
        tokens, probs = self._sampler.sample_draft_tokens(
            logits, self.token_ids, slots, positions, self.draft_topk
        )
        if self.proposals:
            tokens, probs = self.proposals.override_level(len(self.probs), tokens, probs)
        self._advance_frontier(tokens, probs)
        self.logits.append(logits)
        self.probs.append(probs)

    @abstractmethod
    def _advance_frontier(self, tokens: Tensor, probs: Tensor) -> None: ...

    @abstractmethod
    def build_tree(self) -> DraftTree:
        """Select the tokens to verify, and pack them."""

    @abstractmethod
    def get_candidates(self) -> tuple[Tensor, Tensor]:
        """Return the [requests, columns] tokens and parent columns of all candidates."""

    @abstractmethod
    def get_node_probs(self) -> Tensor:
        """Return the drafter's probability of each node of the tree, and 1 for an n-gram token."""

    def update_calibration(self, verify_output: VerifyOutput) -> None:  # noqa: B027
        """Train the model of acceptance probabilities that `build_tree` used, if any."""


class ChainDraft(Draft):
    """One chain per request, padded or truncated to `draft_len` tokens."""

    def __init__(
        self,
        requests: DecodeBatch,
        draft_len: int,
        sampler: Sampler,
        token_ids: Tensor | None,
        match: NGramMatch | None,
        layouts: ChainLayoutCache,
    ) -> None:
        super().__init__(requests, draft_len, sampler, token_ids)
        self._layouts, self._match = layouts, match
        self.frontier = requests.root_tokens
        self._columns = [requests.root_tokens[:, None], *(match[:1] if match else ())]

    def _advance_frontier(self, tokens: Tensor, probs: Tensor) -> None:
        self._columns.append(tokens)
        self.frontier = tokens.flatten()

    def build_tree(self) -> DraftTree:
        num_drafted = self.requests.max_depth
        if self._match:
            num_drafted = num_drafted.minimum(self._match[1] * self.draft_len)
        self._tokens = torch.cat(self._columns, dim=1)
        return self._layouts.pack_chains(self._tokens, num_drafted, self.requests)

    def get_candidates(self) -> tuple[Tensor, Tensor]:
        return self._tokens, self._layouts[self.draft_len].parents[: len(self._tokens)]

    def get_node_probs(self) -> Tensor:
        probs = torch.ones_like(self._tokens, dtype=torch.float32)
        if self.probs:
            probs[:, 1:] = torch.cat(self.probs, dim=1)
        return probs.flatten()


class BudgetDraft(Draft):
    """Verifies the batch's `num_tokens` candidates with the highest acceptance probabilities."""

    def __init__(
        self,
        requests: DecodeBatch,
        step: StepDescriptor,
        sampler: Sampler,
        token_ids: Tensor | None,
        match: NGramMatch | None,
        num_levels: int,
        calibration: Calibration,
    ) -> None:
        super().__init__(requests, step.shape.draft_len, sampler, token_ids)
        assert step.budget is not None
        self._shape, self._budget, self._calibration = step.shape, step.budget, calibration
        self.beam_width, self.draft_topk = step.beam_width, step.budget.draft_topk
        self._num_levels, match_len = num_levels, match[0].shape[1] if match else 0
        self.has_branches = self.draft_topk > 1 or bool(match_len and num_levels)
        self._candidates = Candidates.empty(
            requests.slots, match_len, num_levels, self.beam_width, self.draft_topk
        )
        self._set_beam(ops.init_draft_tree(calibration.weights, self._candidates, requests, match))

    def _set_beam(self, beam: Beam) -> None:
        self._beam, self.frontier = beam, beam.tokens
        if self.beam_width > 1:
            self.parent_indices = beam.parent_indices
            self.masks = beam.masks.view(torch.int32).view(-1, 2)

    def _advance_frontier(self, tokens: Tensor, probs: Tensor) -> None:
        if len(self.probs) >= self._num_levels:  # The kernel would write out of bounds.
            raise ValueError(f"add_level was called more than num_levels={self._num_levels} times")
        # Rejection sampling is exact only if a token's selection is independent of that token.
        confidence = probs if self._sampler.method == "match" else torch.full_like(probs, 0.5)
        beam = ops.expand_draft_tree(
            tokens,
            confidence,
            self._beam,
            len(self.probs),
            self._calibration.weights,
            self._candidates,
            self.requests,
        )
        self._set_beam(beam)

    def build_tree(self) -> DraftTree:
        self.acceptance_histogram = self._candidates.acceptance_probs.new_zeros(
            2, self.draft_len + 1, NUM_PROB_BINS
        )
        tree, self._node_columns = ops.select_draft_tokens(
            self.acceptance_histogram,
            self._candidates,
            self.requests,
            self._shape.num_target_tokens,
            min(self._budget.max_nodes, self._candidates.num_columns),
            self._budget.per_request,
        )
        self._query_start = tree.group.query_start
        return tree

    def get_candidates(self) -> tuple[Tensor, Tensor]:
        return self._candidates.tokens, self._candidates.parents

    def get_node_probs(self) -> Tensor:
        root_and_match = self._candidates.acceptance_probs[:, : 1 + self._candidates.match_len]
        levels = [probs.view(len(self.requests), -1) for probs in self.probs]
        probs = torch.cat([torch.ones_like(root_and_match), *levels], dim=1)
        nodes = torch.arange(len(self._node_columns), device=probs.device)
        request_indices = torch.searchsorted(self._query_start, nodes, right=True) - 1
        return probs[request_indices, self._node_columns]

    def update_calibration(self, verify_output: VerifyOutput) -> None:
        ops.update_calibration(
            self._node_columns,
            self._query_start,
            verify_output,
            self._candidates,
            self.requests.slots,
            self._calibration,
        )


class DraftFactory:
    """Creates the kind of draft that a step needs, so that drafters do not depend on the kind."""

    def __init__(self, table: RequestTable, sampler: Sampler, calibrator: Calibrator) -> None:
        self._table, self._sampler, self._calibrator = table, sampler, calibrator
        self._layouts = ChainLayoutCache(table.num_slots - 1, table.device)
        self._proposals: GrammarProposals | None = None

    def with_proposals(self, proposals: GrammarProposals) -> DraftFactory:
        """Return a factory whose drafts include `proposals`, where that keeps the output exact."""
        factory = copy.copy(self)
        factory._proposals = proposals
        return factory

    def create_draft(
        self,
        requests: DecodeBatch,
        step: StepDescriptor,
        num_levels: int,
        token_ids: Tensor | None = None,
        match: NGramMatch | None = None,
    ) -> Draft:
        """Return a draft that holds `match` and expects `num_levels` calls of `add_level`.

        `token_ids` maps the columns of the drafter's logits to the target's token ids. A chain
        takes `match` or levels, not both.
        """
        budget, sampler, proposals = step.budget, self._sampler, self._proposals
        if budget and budget.max_match_len and match is None:
            match = ops.find_ngram_match(
                self._table.tokens, requests, budget.max_match_len, *_SUFFIX_NGRAM_SIZES, False
            )
        if proposals and match:
            match = proposals.merge_match(match, is_ragged=budget is not None)
        draft: Draft
        if budget is None:
            draft_len = step.shape.draft_len
            draft = ChainDraft(requests, draft_len, sampler, token_ids, match, self._layouts)
        else:
            calibration = self._calibrator.state
            draft = BudgetDraft(requests, step, sampler, token_ids, match, num_levels, calibration)
        # Rejection sampling assumes that each token was sampled from the drafter's logits.
        if not match and draft.draft_topk == 1 and sampler.method == "match":
            draft.proposals = proposals
        return draft
