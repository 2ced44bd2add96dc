"""DFlash, DFlash 2 and DSpark heads, against logits recorded from their authors' packages."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny_models import edit_config, read_tensors, write_block_head, write_eagle3_head
from tests.unittest.models import harness
from tests.unittest.models.record_block_heads import (
    ANCHORS,
    HEADS,
    RECORDING,
    TOKENS,
    get_sliding_layer,
    write_recorded_target,
)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return harness.load_target(write_recorded_target(tmp_path_factory.mktemp("target")))


@pytest.fixture
def write_head(tmp_path, target):
    def write(kind, name="head", **options):
        return write_block_head(tmp_path / name, target.checkpoint.directory, kind, **options)

    return write


def compute_logprobs(head, target):
    draft_len = head.backbone.config.max_draft_len
    logits = [harness.compute_block_logits(head, target, TOKENS, a, draft_len) for a in ANCHORS]
    return torch.stack(logits).log_softmax(-1)


@pytest.mark.parametrize("name", HEADS)
def test_logits_equal_the_recording(write_head, target, name):
    kind, options = HEADS[name]
    head = harness.load_dflash(write_head(kind, **options), target)
    harness.assert_close(compute_logprobs(head, target), load_file(RECORDING)[name])


def test_draft_tokens_map_to_the_ids_of_t2d(write_head, target):
    directory = write_head("dspark", draft_vocab_size=96)
    expected = read_tensors(directory)["t2d"].nonzero()[:, 0]
    assert torch.equal(harness.load_dflash(directory, target).token_ids, expected)


def test_overrides_replace_the_stored_settings(write_head, target):
    directory = write_head("Qwen3DSparkModel", mask_token_id=9, target_layer_ids=[1, 3])
    overrides = {"mask_token_id": 5, "target_layer_ids": [0, 2]}
    head = harness.load_dflash(directory, target, overrides=overrides)
    expected = harness.load_dflash(write_head("Qwen3DSparkModel", "expected"), target)
    assert torch.equal(compute_logprobs(head, target), compute_logprobs(expected, target))
    assert not harness.load_dflash(directory, target, overrides={"markov_rank": 0}).sequential_head


@pytest.mark.parametrize("kind", ["DFlashDraftModel", "dflash2", "dspark"])
@pytest.mark.parametrize("vocab_size", [120, 136])
def test_a_padded_vocabulary_is_limited_to_the_targets(write_head, target, kind, vocab_size):
    directory = write_head(kind, layer={"vocab_size": vocab_size})
    for dummy in (False, True):
        logprobs = compute_logprobs(harness.load_dflash(directory, target, dummy=dummy), target)
        assert logprobs.shape[-1] == min(vocab_size, 128) and not logprobs.isnan().any()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ("dspark", {"mask_token_id": None}, "mask_token_id=None"),
        ("dspark", {"mask_token_id": 128}, "mask_token_id=128 must be below"),
        ("dspark", {"block_size": 129}, "block_size=129"),
        ("dflash", {"block_size": 1}, "block_size=1 must leave a row"),
        ("dflash", {"aux_layer_ids": (0, 6)}, r"target_layer_ids=\[0, 6\] must be among"),
        ("dflash", {"layer": get_sliding_layer(5)}, "sliding_window=5 must be"),
        ("dflash", {"layer": get_sliding_layer(None)}, "sliding_window=None must be"),
        ("dflash", {"layer": {"hidden_size": 32}}, r"hidden_size\] = \[128, 32\]"),
        ("dflash2", {"draft_vocab_size": 96}, "draft_vocab_size=96 must equal"),
        ("dflash2", {"conv_group_size": 7}, "conv_group_size=7 must divide"),
        ("xpress", {}, "speculators_model_type='xpress'"),
        ("Gemma4DSparkModel", {}, r"architectures=\['Gemma4DSparkModel'\]"),
        ("DFlashDraftModel", {"shift_label": True}, "dflash_config.shift_label=True"),
        ("Qwen3DSparkModel", {"layer": get_sliding_layer(9)}, "must all be full_attention"),
    ],
)
def test_an_unsupported_setting_is_rejected_by_name(write_head, target, kind, options, message):
    with pytest.raises(ValueError, match=message):
        harness.load_dflash(write_head(kind, **options), target)


def test_a_tensor_that_the_config_does_not_explain_is_rejected(write_head, target):
    directory = edit_config(write_head("dspark"), markov_rank=0)
    with pytest.raises(ValueError, match=r"does not account for, such as markov_head\.markov_w1"):
        harness.load_dflash(directory, target)
    directory = write_head("DFlashDraftModel")
    tensors = read_tensors(directory) | {"layers.0.self_attn.sinks": torch.zeros(4)}
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.sinks"):
        harness.load_dflash(directory, target)


def test_a_head_under_the_wrong_decoding_type_is_rejected(write_head, target, tmp_path):
    with pytest.raises(ValueError, match="Use decoding_type DFlash or DSpark"):
        harness.load_eagle3(write_head("DFlashDraftModel"), target)
    with pytest.raises(ValueError, match="is not a DFlash or DSpark head"):
        harness.load_dflash(
            write_eagle3_head(tmp_path / "eagle3", target.checkpoint.directory), target
        )
