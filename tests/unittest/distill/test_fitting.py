"""A head trained from token ids learns to draft its target's text."""

import pytest
import torch

from tests.tiny_models import load_reference, read_tensors, write_target
from tests.unittest.models import harness
from trtllm_dyndraft.distill.fitting import train_head
from trtllm_dyndraft.distill.training import Recipe, select_draft_vocabulary


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def sequences(directory):
    prompts = torch.arange(8)[:, None]
    return load_reference(directory).generate(prompts, max_new_tokens=23, do_sample=False).tolist()


def compute_block_logits(head, target, tokens, root, draft_len):
    return harness.compute_block_logits(head, target, tokens, root + 1, 3)[:draft_len]


@pytest.mark.parametrize(
    ("kind", "load_head", "compute_logits"),
    [
        ("eagle3", harness.load_eagle3, harness.compute_draft_logits),
        ("mtp", harness.load_mtp, harness.compute_draft_logits),
        ("dspark", harness.load_dflash, compute_block_logits),
    ],
)
def test_the_reported_acceptance_length_is_what_the_engines_head_reaches(
    tmp_path, directory, sequences, kind, load_head, compute_logits
):
    recipe = Recipe(epochs=30, batch_tokens=192, learning_rate=0.03)
    reported = train_head(load_reference(directory), sequences * 2, tmp_path, kind, recipe)

    target = harness.load_target(directory)
    head, held_out = load_head(tmp_path, target), torch.tensor(sequences[0])
    root = num_steps = 0
    while (num_remaining := len(held_out) - root - 2) > 0:
        drafts = compute_logits(head, target, held_out, root, min(3, num_remaining)).argmax(-1)
        accepted = (drafts == held_out[root + 2 :][: len(drafts)]).cumprod(0).sum()
        root, num_steps = root + int(accepted) + 1, num_steps + 1
    assert reported == pytest.approx((len(held_out) - 2) / num_steps)
    assert reported > 2


def test_the_seed_determines_the_head(tmp_path, directory, sequences):
    heads = []
    for index, seed in enumerate([0, 0, 1]):
        output = tmp_path / str(index)
        train_head(load_reference(directory), sequences, output, recipe=Recipe(epochs=1, seed=seed))
        heads.append(read_tensors(output)["fc.weight"])
    assert torch.equal(heads[0], heads[1])
    assert not torch.equal(heads[0], heads[2])


def test_too_little_text_is_rejected(tmp_path, directory):
    with pytest.raises(ValueError, match="at least 2 sequences"):
        train_head(load_reference(directory), [[1, 2, 3], [4, 5], []], tmp_path)


@pytest.mark.parametrize("name", ["epochs", "max_minutes", "batch_tokens", "draft_vocab_size"])
@pytest.mark.parametrize("value", [0, -1, float("nan")])
def test_a_recipe_rejects_a_value_that_is_not_positive(name, value):
    with pytest.raises(ValueError, match=name):
        Recipe(**{name: value})


def test_the_draft_vocabulary_takes_common_tokens_and_then_low_ids():
    assert select_draft_vocabulary(torch.tensor([0, 0, 0, 9, 0, 5]), 3).tolist() == [0, 3, 5]
