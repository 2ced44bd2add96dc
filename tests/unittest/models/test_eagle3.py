"""EAGLE-3 heads compute what the `speculators` package does, and must match their target."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny_models import (
    edit_config,
    read_tensors,
    write_eagle3_head,
    write_mtp_head,
    write_target,
)
from tests.unittest.models.harness import (
    assert_close,
    compute_draft_logits,
    load_eagle3,
    load_target,
)
from tests.unittest.models.record_speculators import (
    HEADS,
    NUM_STEPS,
    RECORDING,
    ROOTS,
    TOKENS,
    write_recorded_target,
)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return load_target(write_recorded_target(tmp_path_factory.mktemp("target")))


def compute_all_drafts(head, target):
    return torch.stack(
        [compute_draft_logits(head, target, TOKENS, root, NUM_STEPS) for root in ROOTS]
    )


@pytest.mark.parametrize("name", HEADS)
def test_logits_equal_speculators(tmp_path, target, name):
    write_eagle3_head(tmp_path, target.checkpoint.directory, "speculators", **HEADS[name])
    assert_close(
        compute_all_drafts(load_eagle3(tmp_path, target), target), load_file(RECORDING)[name]
    )


@pytest.mark.parametrize(("layout", "layers"), [("eagle", {2, 0, 1}), ("specforge", None)])
def test_the_other_layouts_give_the_same_logits(tmp_path, target, layout, layers):
    write_eagle3_head(tmp_path, target.checkpoint.directory, layout)
    head = load_eagle3(tmp_path, target, layers_to_capture=layers)
    assert_close(compute_all_drafts(head, target), load_file(RECORDING)["plain"])


def test_token_ids_are_the_tokens_that_t2d_keeps(tmp_path, target):
    head = load_eagle3(write_eagle3_head(tmp_path, target.checkpoint.directory), target)
    assert torch.equal(head.token_ids, read_tensors(tmp_path)["t2d"].nonzero()[:, 0])
    write_eagle3_head(tmp_path, target.checkpoint.directory, draft_vocab_size=128)
    assert load_eagle3(tmp_path, target).token_ids is None


@pytest.mark.parametrize(("num_layers", "expected"), [(32, (1, 15, 28)), (3, (0, 1, 2))])
def test_the_default_layers(tmp_path, llama, num_layers, expected):
    deep = load_target(edit_config(llama, num_hidden_layers=num_layers), dummy=True)
    head = load_eagle3(write_eagle3_head(tmp_path / "head", llama, "eagle"), deep)
    assert (head.aux_layer_ids, head.aux_hidden_size) == (expected, 192)


def test_a_head_may_be_narrower_than_its_target_if_it_shares_no_weights(tmp_path, target):
    write_eagle3_head(tmp_path, target.checkpoint.directory, hidden_size=32, own_embedding=True)
    assert compute_all_drafts(load_eagle3(tmp_path, target), target).shape == (3, 3, 96)
    write_eagle3_head(tmp_path, target.checkpoint.directory, hidden_size=32)
    with pytest.raises(ValueError, match="lacks the tensor embed_tokens"):
        load_eagle3(tmp_path, target)


@pytest.mark.parametrize(
    ("top_level_ids", "nested_ids", "layers_to_capture", "expected"),
    [
        ([2, 9, 20], None, None, (1, 8, 19)),
        ([0, 9, 32], None, None, (-1, 8, 31)),
        (None, [2, 9, 20], None, (2, 9, 20)),
        (None, [1, 15, 28], None, (1, 15, 28)),
        (None, [2, 16, 29], None, (1, 15, 28)),
        (None, [20, 26, 32], None, (19, 25, 31)),
        ([2, 10, 21], [1, 9, 20], None, (1, 9, 20)),
        ([2, 9, 20], None, [-1, 3, 31], (3, 31, 32)),
    ],
)
def test_layer_ids_follow_the_convention_of_their_key(
    tmp_path, llama, top_level_ids, nested_ids, layers_to_capture, expected
):
    deep = load_target(edit_config(llama, num_hidden_layers=32), dummy=True)
    directory = edit_config(
        write_eagle3_head(tmp_path / "head", llama),
        eagle_aux_hidden_state_layer_ids=top_level_ids,
        eagle_config={"eagle_aux_hidden_state_layer_ids": nested_ids},
    )
    assert (
        load_eagle3(directory, deep, layers_to_capture=layers_to_capture).aux_layer_ids == expected
    )


def test_a_dummy_head_needs_only_a_config(tmp_path, target):
    (write_eagle3_head(tmp_path, target.checkpoint.directory) / "model.safetensors").unlink()
    head = load_eagle3(tmp_path, target, dummy=True)
    assert head.token_ids.tolist() == list(range(96))
    assert compute_all_drafts(head, target).isfinite().all()


@pytest.mark.parametrize(
    ("other", "shape"), [({"hidden_size": 32}, "128, 32"), ({"vocab_size": 100}, "100, 64")]
)
def test_a_head_for_another_target_is_rejected_with_both_shapes(tmp_path, target, other, shape):
    write_eagle3_head(tmp_path, write_target(tmp_path / "other", **other))
    with pytest.raises(ValueError, match=rf"\[{shape}\].*\[128, 64\]"):
        load_eagle3(tmp_path, target)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}}, "layers 0 to 3"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": "1,2"}}, "'1,2'.*list of integers"),
        ({"eagle_config": [1]}, "eagle_config=.*must be an object"),
        (
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2]}},
            r"\[64, 192\].*\[64, 128\]",
        ),
        ({"eagle_config": {"eh_proj_before_attn": True}}, "eh_proj_before_attn"),
        ({"eagle_config": {"parallel_draft_step": 4}}, "parallel_draft_step"),
        ({"dyndraft_format_version": 2}, "dyndraft_format_version=2.*Upgrade"),
        ({"speculators_model_type": "dflash"}, "'dflash'"),
        ({"num_hidden_layers": 2}, "num_hidden_layers=2"),
        ({"draft_vocab_size": 64}, r"d2t .*\[96\].*\[64\]"),
        ({"draft_vocab_size": 0}, "draft_vocab_size=0"),
        ({"draft_vocab_size": 10**12}, "draft_vocab_size=1000000000000"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_config_that_is_unsupported_is_rejected(tmp_path, target, changes, message):
    edit_config(write_eagle3_head(tmp_path, target.checkpoint.directory), **changes)
    with pytest.raises(ValueError, match=message):
        load_eagle3(tmp_path, target)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d2t": torch.full([96], 33)}, "d2t must map"),
        ({"d2t": torch.full([96], -1)}, "d2t must map"),
        ({"d2t": -torch.arange(96)}, "d2t must map"),
        ({"input_norm.weight": torch.ones(192)}, "not account for.*input_norm"),
    ],
)
def test_unsupported_tensors_are_rejected(tmp_path, target, changes, message):
    write_eagle3_head(tmp_path, target.checkpoint.directory)
    save_file(read_tensors(tmp_path) | changes, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_eagle3(tmp_path, target)


def test_an_mtp_head_is_rejected(tmp_path, target):
    with pytest.raises(ValueError, match="decoding_type MTP"):
        load_eagle3(write_mtp_head(tmp_path, target.checkpoint.directory), target)
