from types import SimpleNamespace

import pytest

from trtllm_dyndraft.trtllm.drafts import DraftResizer


def create_resizer(vocab_offsets):
    spec_config = SimpleNamespace(
        max_draft_len=4,
        use_rejection_sampling=True,
        get_runtime_tokens_per_gen_step=lambda draft_len: draft_len + 1,
    )
    model = SimpleNamespace(spec_worker=SimpleNamespace(_d2t=vocab_offsets))
    return DraftResizer(SimpleNamespace(spec_config=spec_config, model=model), is_last_stage=True)


def test_rejection_sampling_needs_the_padding_token_in_the_draft_vocabulary():
    create_resizer([0, 2])
    with pytest.raises(ValueError, match="starts at token 3"):
        create_resizer([3, 3])
