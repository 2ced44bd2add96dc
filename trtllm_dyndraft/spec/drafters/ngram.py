"""N-gram (prompt lookup) drafting."""

from __future__ import annotations

from trtllm_dyndraft import ops
from trtllm_dyndraft.config.speculative import NGramDecodingConfig
from trtllm_dyndraft.models.decoder import Decoder
from trtllm_dyndraft.ops.decode_step import DecodeBatch
from trtllm_dyndraft.spec.draft_tree import Draft, DraftFactory
from trtllm_dyndraft.spec.drafters.base import Drafter, load_drafter
from trtllm_dyndraft.spec.step_descriptor import StepDescriptor


class NGramDrafter(Drafter):
    """Proposes the tokens that followed an earlier occurrence of the request's last n-gram."""

    max_draft_steps = 0

    def __init__(self, spec: NGramDecodingConfig) -> None:
        super().__init__(spec.max_draft_len or 0)
        self._spec = spec

    def propose_draft(
        self, requests: DecodeBatch, step: StepDescriptor, factory: DraftFactory
    ) -> Draft:
        match = ops.find_ngram_match(
            self._table.tokens,
            requests,
            step.shape.draft_len,
            self._spec.min_matching_ngram_size,
            self._spec.max_matching_ngram_size,
            self._spec.is_use_oldest,
        )
        return factory.create_draft(requests, step, num_levels=0, match=match)


@load_drafter.register(NGramDecodingConfig)
def _load_ngram(spec: NGramDecodingConfig, target: Decoder, dummy: bool, quantize: bool) -> Drafter:
    return NGramDrafter(spec)
