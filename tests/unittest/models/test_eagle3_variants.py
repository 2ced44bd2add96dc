"""Variants of an EAGLE-3 checkpoint compute what a head built from transformers' layers does."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel

from tests.tiny_models import (
    SHAPE,
    edit_config,
    load_reference,
    read_tensors,
    write_eagle3_head,
)
from tests.unittest.models.harness import (
    TOKENS,
    assert_close,
    build_attention_mask,
    compute_draft_logits,
    load_eagle3,
    load_target,
)

ROOT, NUM_STEPS = 20, 3
LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"


def compute_target_states(directory):
    """Return the embeddings, each layer's output and the final normed state."""
    model, states = load_reference(directory).model, []
    for module in (model.embed_tokens, *model.layers, model.norm):
        module.register_forward_hook(lambda _, __, output: states.append(output))
    model(TOKENS[None, : ROOT + 1])
    return states


@torch.no_grad()
def compute_reference_logits(
    target, head, family="llama", state_indices=(1, 2, 3), sliding_window=None, post_norm=False
):
    """Run each draft step over the whole history, without a cache."""
    tensors = read_tensors(head)
    model = AutoModel.from_config(AutoConfig.for_model(family, **SHAPE))
    layer = model.layers[0]
    for name, parameter in layer.named_parameters():
        parameter.data = tensors[f"midlayer.{name}"]

    def normalize(states, name):
        return torch.rms_norm(states, [states.shape[-1]], tensors[f"{name}.weight"], 1e-6)

    target_states = compute_target_states(target)
    states = torch.cat([target_states[index] for index in state_indices], dim=-1)
    if "fc.weight" in tensors:
        states = states @ tensors["fc.weight"].T
    embedding, logits = read_tensors(target)["model.embed_tokens.weight"], []
    for length in range(ROOT + 1, ROOT + 1 + NUM_STEPS):
        embedded = layer.input_layernorm(embedding[TOKENS[None, 1 : length + 1]])
        inputs = torch.cat([embedded, normalize(states, "midlayer.hidden_norm")], dim=-1)
        rope = model.rotary_emb(inputs, torch.arange(length)[None])
        output = layer.self_attn(inputs, rope, build_attention_mask(length, sliding_window))[0]
        output = (states + output)[:, -1:]
        output = output + layer.mlp(layer.post_attention_layernorm(output))
        normed = normalize(output, "norm")
        states = torch.cat([states, normed if post_norm else output], dim=1)
        logits.append(normed[0, 0] @ tensors["lm_head.weight"].T)
    return torch.stack(logits)


def compute_head_logits(target_directory, head_directory, **options):
    target = load_target(target_directory)
    return compute_draft_logits(
        load_eagle3(head_directory, target, **options), target, TOKENS, ROOT, NUM_STEPS
    )


@pytest.mark.parametrize(
    ("changes", "reference_options"),
    [
        ({"max_position_embeddings": 8}, {}),
        ({"sliding_window": 6}, {"sliding_window": 6}),
        ({"sliding_window": 6, "use_sliding_window": False}, {}),
        ({"sliding_window": 6, "layer_types": ["full_attention"] * 3}, {}),
        (
            {"model_type": "qwen2", "sliding_window": 6, "use_sliding_window": True}
            | {"layer_types": ["sliding_attention"]},
            {"sliding_window": 6},
        ),
        ({"eagle_config": None, LAYER_IDS_KEY: [0, 1, 3]}, {"state_indices": (0, 1, 3)}),
        ({"eagle_config": {LAYER_IDS_KEY: [1, 2, 3]}}, {}),
        (
            {"eagle_config": {LAYER_IDS_KEY: [0, 1, 2], "return_hidden_post_norm": True}},
            {"post_norm": True},
        ),
    ],
)
def test_config_options_equal_transformers(tmp_path, llama, changes, reference_options):
    head = edit_config(write_eagle3_head(tmp_path, llama), **changes)
    expected = compute_reference_logits(llama, head, **reference_options)
    assert_close(compute_head_logits(llama, head), expected)


@pytest.mark.parametrize("declared_family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("stored_family", ["llama", "qwen2", "qwen3"])
def test_the_stored_tensors_determine_biases_and_qk_norm(
    tmp_path, llama, stored_family, declared_family
):
    head = write_eagle3_head(tmp_path, llama, model_type=stored_family)
    edit_config(head, model_type=declared_family, head_dim=None)
    assert_close(
        compute_head_logits(llama, head), compute_reference_logits(llama, head, stored_family)
    )


def test_layer_minus_one_is_the_final_normed_state_and_comes_last(tmp_path, llama):
    head = write_eagle3_head(tmp_path, llama)
    expected = compute_reference_logits(llama, head, state_indices=(1, 3, 4))
    assert_close(compute_head_logits(llama, head, layers_to_capture=[-1, 0, 2]), expected)


@pytest.mark.parametrize("layers", [None, [-1]])
def test_a_head_without_fc_reads_the_final_normed_state(tmp_path, llama, layers):
    head = edit_config(
        write_eagle3_head(tmp_path, llama), eagle_config={"use_aux_hidden_state": False}
    )
    tensors = read_tensors(head)
    del tensors["fc.weight"]
    save_file(tensors, head / "model.safetensors")
    expected = compute_reference_logits(llama, head, state_indices=(4,))
    assert_close(compute_head_logits(llama, head, layers_to_capture=layers), expected)


@pytest.mark.parametrize("vocab_size", [120, 136])
def test_a_head_may_have_other_vocabulary_padding(tmp_path, llama, vocab_size):
    head = write_eagle3_head(tmp_path, llama, vocab_size=vocab_size, draft_vocab_size=vocab_size)
    assert_close(compute_head_logits(llama, head), compute_reference_logits(llama, head)[:, :128])
