"""MTP heads compute what transformers' MTP layer does."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import modeling_layers

from tests.tiny_models import (
    MTP_LAYOUTS,
    edit_config,
    load_reference,
    read_tensors,
    write_eagle3_head,
    write_mtp_head,
    write_target,
)
from tests.unittest.models.harness import (
    TOKENS,
    assert_close,
    build_attention_mask,
    compute_draft_logits,
    compute_logits,
    load_mtp,
    load_target,
)

ROOT, NUM_STEPS = 11, 3


def build_reference_layer(model, tensors, layout, index):
    """Return one module of a checkpoint, as a transformers MtpLayer."""
    mimo, deepseek = f"model.mtp_layers.{index}.", f"model.layers.{3 + index}."
    block, outer, *stored = {
        "mimo": (
            mimo,
            mimo,
            "token_layernorm",
            "hidden_layernorm",
            "input_proj",
            "final_layernorm",
        ),
        "deepseek": (deepseek, deepseek, "enorm", "hnorm", "eh_proj", "shared_head.norm"),
        "qwen": (
            f"mtp.layers.{index}.",
            "mtp.",
            "pre_fc_norm_embedding",
            "pre_fc_norm_hidden",
            "fc",
            "norm",
        ),
    }[layout]
    model.config.mtp_hidden_states_first = layout == "mimo"
    layer = modeling_layers.MtpLayer(
        model.config, type(model.model.layers[0]), type(model.model.norm), 0
    )
    layer.mtp_block.load_state_dict({n: tensors[block + n] for n in layer.mtp_block.state_dict()})
    for part, name in zip(("enorm", "hnorm", "eh_proj", "post_norm"), stored, strict=True):
        getattr(layer, part).weight.data = tensors[f"{outer}{name}.weight"]
    return layer


@torch.no_grad()
def compute_reference_draft(target, head, layout, num_modules, sliding_window=None):
    """Run each draft step over the whole history, without a cache."""
    model, tensors = load_reference(target), read_tensors(head)
    states = model.model(TOKENS[None, : ROOT + 1]).last_hidden_state
    for depth in range(NUM_STEPS):
        layer = build_reference_layer(model, tensors, layout, min(depth, num_modules - 1))
        positions = torch.arange(states.shape[1])[None]
        embedded = model.model.embed_tokens(TOKENS[positions + 1])
        embedded[:, 0] *= layout == "qwen"  # vLLM zeroes the first token for the others
        rope = model.model.rotary_emb(embedded, positions)
        mask = build_attention_mask(states.shape[1], sliding_window)
        output = layer(embedded, states, rope, mask, positions, None)
        states = torch.cat([states, output[:, -1:]], dim=1)
    return model.lm_head(states[0, -NUM_STEPS:])


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpLayer"), reason="needs a newer transformers")
@pytest.mark.parametrize("num_modules", [1, 2, 3])
@pytest.mark.parametrize(
    ("layout", "family"), [("mimo", "mimo"), ("deepseek", "llama"), ("qwen", "qwen3")]
)
def test_logits_equal_transformers(tmp_path, layout, family, num_modules):
    target = load_target(write_target(tmp_path / "target", family))
    directory = write_mtp_head(
        tmp_path / "head", target.checkpoint.directory, layout, num_modules=num_modules
    )
    head = load_mtp(directory, target)
    assert (head.num_modules, head.aux_layer_ids, head.token_ids) == (num_modules, (), None)
    expected = compute_reference_draft(target.checkpoint.directory, directory, layout, num_modules)
    assert_close(compute_draft_logits(head, target, TOKENS, ROOT, NUM_STEPS), expected)


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpLayer"), reason="needs a newer transformers")
@pytest.mark.parametrize(
    ("changes", "sliding_window"),
    [
        ({"sliding_window": 5}, 5),
        ({"sliding_window": 5, "use_sliding_window": False}, None),
        ({"model_type": "qwen2"}, None),
        ({"model_type": "qwen3", "max_position_embeddings": 8}, None),
    ],
)
def test_head_config_options_equal_transformers(tmp_path, llama, changes, sliding_window):
    target, directory = load_target(llama), edit_config(write_mtp_head(tmp_path, llama), **changes)
    expected = compute_reference_draft(llama, directory, "mimo", 1, sliding_window)
    assert_close(compute_first_draft(load_mtp(directory, target), target), expected)


def compute_first_draft(head, target):
    return compute_draft_logits(head, target, TOKENS, ROOT, NUM_STEPS)


@pytest.mark.parametrize("layout", MTP_LAYOUTS)
def test_a_head_inside_the_target_is_found_and_does_not_change_the_target(tmp_path, llama, layout):
    plain = load_target(llama)
    separate_head = load_mtp(write_mtp_head(tmp_path / "head", llama, layout), plain)
    target = load_target(write_mtp_head(llama, llama, layout))
    assert torch.equal(compute_logits(target), compute_logits(plain))
    assert torch.equal(
        compute_first_draft(load_mtp(None, target), target),
        compute_first_draft(separate_head, plain),
    )


def test_a_modules_own_embedding_and_output_layer_are_used(tmp_path, llama):
    target, directory = load_target(llama), write_mtp_head(tmp_path / "head", llama, "deepseek")
    expected, base = compute_first_draft(load_mtp(directory, target), target), read_tensors(llama)
    tensors = read_tensors(directory)
    tensors["model.layers.3.enorm.weight"] *= -1  # which undoes the embedding's sign
    tensors["model.layers.3.embed_tokens.weight"] = -base["model.embed_tokens.weight"]
    tensors["model.layers.3.shared_head.head.weight"] = 2 * base["lm_head.weight"]
    save_file(tensors, directory / "model.safetensors")
    assert_close(compute_first_draft(load_mtp(directory, target), target), 2 * expected)


def test_a_dummy_head_needs_only_a_config(llama):
    (llama / "model.safetensors").unlink()
    target = load_target(edit_config(llama, num_nextn_predict_layers=2), dummy=True)
    head = load_mtp(None, target, dummy=True)
    assert head.num_modules == 2
    assert compute_first_draft(head, target).isfinite().all()


def test_the_error_for_a_missing_head_suggests_distill(llama):
    with pytest.raises(ValueError, match=r"no MTP module 0.*trtllm-dyndraft distill"):
        load_mtp(None, load_target(llama))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 32}, r"\[128, 32\].*\[128, 64\]"),
        ({"num_nextn_predict_layers": 2}, "no MTP module 1"),
        ({"num_nextn_predict_layers": -1}, "num_nextn_predict_layers=-1"),
        ({"model_type": "qwen3_next"}, "qwen3_next"),
        ({"dyndraft_format_version": 2}, "dyndraft_format_version=2"),
    ],
)
def test_a_config_that_is_unsupported_is_rejected(tmp_path, llama, changes, message):
    with pytest.raises(ValueError, match=message):
        load_mtp(edit_config(write_mtp_head(tmp_path, llama), **changes), load_target(llama))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mlp.gate.weight", "mixture of experts"),
        ("self_attn.kv_b_proj.weight", "latent attention"),
        ("self_attn.sinks", "not account for.*sinks"),
    ],
)
def test_a_layer_of_another_kind_is_rejected(tmp_path, llama, name, message):
    tensors = read_tensors(write_mtp_head(tmp_path, llama, "deepseek"))
    save_file(tensors | {f"model.layers.3.{name}": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_mtp(tmp_path, load_target(llama))


def test_an_eagle3_head_is_rejected(tmp_path, llama):
    with pytest.raises(ValueError, match="decoding_type Eagle3"):
        load_mtp(write_eagle3_head(tmp_path, llama), load_target(llama))
