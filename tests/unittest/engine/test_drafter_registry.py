"""A new kind of drafter needs only a `Drafter` subclass and its registration."""

import pytest
import torch

from tests.engine_helpers import force_draft_lens, generate_greedy, start_llm, sum_draft_counts
from tests.tiny_models import write_target
from tests.unittest.engine.test_lossless import assert_greedy
from trtllm_dyndraft import NGramDecodingConfig
from trtllm_dyndraft.spec.draft_tree import DraftFactory
from trtllm_dyndraft.spec.drafters.base import Drafter, load_drafter

FORCED_TOKEN = 7


class ConstantDecodingConfig(NGramDecodingConfig):
    pass


class ConstantDrafter(Drafter):
    """Like a block drafter, it has the logits of every level before it samples the first."""

    supports_trees, max_draft_steps = True, 1

    def __init__(self, max_draft_len, vocab_size):
        super().__init__(max_draft_len)
        self._logits = 8.0 * (torch.arange(vocab_size) == FORCED_TOKEN)

    def propose_draft(self, requests, step, factory):
        draft = factory.create_draft(requests, step, step.shape.draft_len)
        slots = requests.slots.repeat_interleave(draft.beam_width)
        root_positions = requests.num_past.repeat_interleave(draft.beam_width)
        for depth in range(draft.draft_len):
            draft.add_level(self._logits.repeat(len(slots), 1), slots, root_positions + depth)
        return draft


@load_drafter.register(ConstantDecodingConfig)
def load_constant_drafter(spec, target, dummy, quantize):
    return ConstantDrafter(spec.max_draft_len, target.config.vocab_size)


def test_a_registered_drafter_drafts_chains_and_trees(tmp_path):
    target, prompts = write_target(tmp_path), [[1, 2, 3], [4]]
    with start_llm(target, ConstantDecodingConfig(max_draft_len=3)) as llm:
        generate_greedy(llm, prompts, 12, logit_bias={FORCED_TOKEN: 100})
        assert sum_draft_counts(llm.get_stats()) == (18, 18)
        policy = force_draft_lens(llm, [(3, 12), 0, 2], suffix_match=False)
        assert_greedy(target, prompts, generate_greedy(llm, prompts, 12))
    assert policy.outcomes[0].num_drafted.sum() == 22


def test_more_levels_than_declared_is_an_error(tmp_path, mocker):
    create_draft = DraftFactory.create_draft
    mocker.patch.object(
        DraftFactory,
        "create_draft",
        lambda self, requests, step, num_levels: create_draft(self, requests, step, 0),
    )
    with start_llm(write_target(tmp_path), ConstantDecodingConfig(max_draft_len=3)) as llm:
        force_draft_lens(llm, [(3, 12)], suffix_match=False)
        with pytest.raises(RuntimeError, match="more than num_levels=0"):
            generate_greedy(llm, [[1, 2, 3]], 12)
