"""The decoder computes what transformers computes."""

import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiny_models import FAMILIES, edit_config, load_reference, read_config, write_target
from tests.unittest.models.harness import (
    TOKENS,
    allocate_cache,
    assert_close,
    build_metadata,
    compute_logits,
    load_target,
    run_prefill,
)

ORIGINAL = {"original_max_position_embeddings": 128}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "yarn": {"factor": 4.0} | ORIGINAL,
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
}
YARN = {"type": "yarn"} | ROPES["yarn"]
WINDOW = {"sliding_window": 7}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


def rewrite_config(directory, removed_keys, changes):
    config = {k: v for k, v in read_config(directory).items() if k not in removed_keys}
    (directory / "config.json").write_text(json.dumps(config | changes))


def compute_reference_logits(directory):
    return load_reference(directory)(TOKENS[None]).logits[0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_logits_equal_transformers(tmp_path, family, tied, sharded):
    write_target(tmp_path, family, sharded=sharded, tie_word_embeddings=tied)
    assert (tmp_path / "model.safetensors.index.json").exists() == sharded
    assert_close(compute_logits(load_target(tmp_path)), compute_reference_logits(tmp_path))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 4, "rms_norm_eps": 0.1}),
        ("qwen3", {"attention_bias": True, "head_dim": 32}),
        ("mistral", {"sliding_window": len(TOKENS)}),
    ],
)
def test_config_options_equal_transformers(tmp_path, family, config):
    write_target(tmp_path, family, **config)
    assert_close(compute_logits(load_target(tmp_path)), compute_reference_logits(tmp_path))


@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rope_equals_transformers_under_both_keys(llama, kind, key):
    config = read_config(llama)
    config.pop("rope_parameters", None)
    if key == "rope_scaling":
        config |= {"rope_theta": 500.0, key: {"type": kind} | ROPES[kind]}
    else:
        config |= {key: {"rope_type": kind, "rope_theta": 500.0} | ROPES[kind]}
    (llama / "config.json").write_text(json.dumps(config))
    assert_close(compute_logits(load_target(llama)), compute_reference_logits(llama))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN | {"truncate": True}},
        {"rope_scaling": YARN | {"truncate": False}},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN | {"attention_factor": 1.5, "beta_fast": 8.0, "beta_slow": 2.0}},
        {"rope_scaling": YARN | {"finetuned": True}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 32},
        {"rope_scaling": YARN | {"factor": None}, "original_max_position_embeddings": 32},
        {
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | ROPES["llama3"],
            "original_max_position_embeddings": 32,
        },
        {"rope_scaling": None, "rope_theta": 50},
        {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
    ],
)
def test_rope_options_equal_transformers(llama, changes):
    rewrite_config(llama, {"rope_parameters"}, changes)
    assert_close(compute_logits(load_target(llama)), compute_reference_logits(llama))


@pytest.mark.parametrize(
    ("family", "changes", "sliding_layers"),
    [
        ("llama", WINDOW, ()),
        ("mistral", WINDOW, (0, 1, 2)),
        ("mistral", {"sliding_window": None}, ()),
        ("mistral", WINDOW | ALTERNATING, (0, 2)),
        ("qwen2", WINDOW | {"max_window_layers": 0}, ()),
        ("qwen2", QWEN_WINDOW, ()),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}, (1, 2)),
        ("qwen3", QWEN_WINDOW | ALTERNATING, (0, 2)),
        ("mimo", QWEN_WINDOW | {"max_window_layers": 2}, (2,)),
    ],
)
def test_sliding_windows_equal_transformers(tmp_path, family, changes, sliding_layers):
    write_target(tmp_path, family)
    rewrite_config(tmp_path, {"layer_types", "use_sliding_window", "max_window_layers"}, changes)
    decoder = load_target(tmp_path)
    assert (decoder.config.sliding_layers, decoder.max_seq_len) == (sliding_layers, 512)
    assert_close(compute_logits(decoder), compute_reference_logits(tmp_path))


@pytest.mark.parametrize("family", FAMILIES)
def test_use_sliding_window_false_disables_the_window(tmp_path, family):
    expected = compute_reference_logits(write_target(tmp_path, family))
    changes = WINDOW | {"use_sliding_window": False, "max_window_layers": 0}
    rewrite_config(tmp_path, {"layer_types"}, changes)
    assert_close(compute_logits(load_target(tmp_path, max_seq_len=512)), expected)


def test_absent_keys_take_the_defaults_of_transformers(tmp_path):
    write_target(tmp_path, "mistral", num_attention_heads=16, num_key_value_heads=8, head_dim=4)
    keys = {"num_key_value_heads", "head_dim", "rms_norm_eps", "rope_parameters", "sliding_window"}
    rewrite_config(tmp_path, keys, {})
    assert_close(compute_logits(load_target(tmp_path)), compute_reference_logits(tmp_path))


def test_a_stored_lm_head_overrides_tie_word_embeddings(llama):
    expected = compute_reference_logits(llama)
    assert_close(
        compute_logits(load_target(edit_config(llama, tie_word_embeddings=True))), expected
    )


def test_aux_states_are_the_outputs_of_the_named_layers(llama):
    states = load_reference(llama)(TOKENS[None], output_hidden_states=True).hidden_states
    hidden, aux_states = run_prefill(load_target(llama), aux_layer_ids=(1, 0))
    assert_close(aux_states, torch.cat([states[2][0], states[1][0]], dim=-1))
    assert_close(hidden, states[-1][0])


def test_aux_states_may_include_the_embeddings_and_the_final_state(llama):
    states = load_reference(llama)(TOKENS[None], output_hidden_states=True).hidden_states
    decoder = load_target(llama)
    cache = allocate_cache(decoder.config, 3)
    _, aux_states = decoder.forward(
        TOKENS, cache, build_metadata(0, len(TOKENS)), (-1, 0, 3), num_outputs=1
    )
    assert_close(aux_states, torch.cat([states[0][0], states[1][0], states[3][0]], dim=-1))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(boundaries=st.sets(st.integers(1, len(TOKENS) - 1), max_size=6))
def test_chunks_give_the_same_states_as_one_pass(pristine_llama, boundaries):
    decoder, bounds = load_target(pristine_llama), [0, *sorted(boundaries), len(TOKENS)]
    cache = allocate_cache(decoder.config, decoder.config.num_layers)
    chunks = [
        decoder.forward(TOKENS[start:stop], cache, build_metadata(start, stop))[0]
        for start, stop in pairwise(bounds)
    ]
    assert_close(torch.cat(chunks), run_prefill(decoder)[0])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dummy_weights_need_only_a_config_and_are_finite_and_repeatable(llama, dtype):
    (llama / "model.safetensors").unlink()
    edit_config(llama, num_hidden_layers=40)
    first, second = (compute_logits(load_target(llama, dummy=True, dtype=dtype)) for _ in range(2))
    assert first.dtype == getattr(torch, dtype)
    assert 0.5 < first.std() < 2
    assert torch.equal(first, second)
