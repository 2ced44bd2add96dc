"""Verifies a draft tree against the target's logits, and commits the accepted tokens."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from trtllm_dyndraft import ops
from trtllm_dyndraft.ops.decode_step import VerifyOutput
from trtllm_dyndraft.ops.metadata import DraftTree
from trtllm_dyndraft.sampling.sampler import NodeLogprobs, Sampler
from trtllm_dyndraft.spec.draft_tree import Draft
from trtllm_dyndraft.spec.request_table import RequestTable
from trtllm_dyndraft.spec.synthetic import SyntheticAcceptance


@dataclass(slots=True)
class VerifiedDraft:
    """The device tensors of one step. After a graph replay they are valid until the next one."""

    draft: Draft
    tree: DraftTree
    logits: Tensor  # [nodes, vocabulary] the target's
    samples: Tensor  # [nodes] the target's token after each node
    verify_output: VerifyOutput


class Verifier:
    """Samples the target at every node, and accepts the path on which the drafts equal the samples.

    The `compute_*` methods must run before the step's tokens enter the sampler's history.
    """

    def __init__(
        self, table: RequestTable, sampler: Sampler, synthetic: SyntheticAcceptance | None
    ) -> None:
        self._table, self._sampler, self._synthetic = table, sampler, synthetic

    def verify_draft(self, draft: Draft, tree: DraftTree, logits: Tensor) -> VerifiedDraft:
        """Append each request's accepted tokens, and one of the target's, to the request table."""
        samples, num_usable = self._sampler.verify_draft_tokens(
            logits, tree, draft.logits, draft.token_ids
        )
        draft.logits.clear()  # A CUDA graph retains its outputs, and these are large.
        if self._synthetic and draft.draft_len:
            samples = self._synthetic.replace_samples(samples, tree, *draft.get_candidates())
        verify_output = ops.verify_tree(
            samples, num_usable, tree, draft.requests, self._table.request_state, self._table.tokens
        )
        return VerifiedDraft(draft, tree, logits, samples, verify_output)

    def compute_logprobs(self, verified: VerifiedDraft, top_n: int) -> NodeLogprobs:
        """Return the logprobs along each accepted path, as [requests, max_depth + 1, ...]."""
        tree = verified.tree
        logprobs = self._sampler.compute_logprobs(verified.logits, tree, verified.samples, top_n)
        path_nodes = tree.group.query_start[:, None] + verified.verify_output.paths
        return NodeLogprobs._make(values[path_nodes] for values in logprobs)

    def compute_expected_acceptance(self, verified: VerifiedDraft) -> Tensor:
        """Sum, by depth, the acceptance probabilities of the nodes whose parent was accepted."""
        tree = verified.tree
        probs = self._sampler.compute_expected_acceptance(
            verified.logits, tree, verified.draft.get_node_probs()
        )
        parents = tree.get_packed_parents().clamp(0, len(probs) - 1)
        is_reached = verified.verify_output.accepted_cache_index[parents] >= 0
        sums = probs.new_zeros(tree.max_depth + 1)
        return sums.index_add_(0, tree.depths, probs * is_reached)[1:]
