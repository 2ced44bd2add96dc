"""A profile applies to checkpoints with the measured shapes and settings, whatever their names."""

import json
from types import SimpleNamespace

import pytest

from trtllm_dyndraft.core.auto.identity import build_model_identity, find_differences
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.tune.measurements import load_measurements

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "vocab_size": 128,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def write_config(tmp_path):
    def write_config(name, config=CONFIG, **changes):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config | changes))
        return str(tmp_path / name)

    return write_config


def build_identity(model, head=None, decoding_type="Eagle3"):
    spec = SimpleNamespace(decoding_type=decoding_type, speculative_model=head)
    return build_model_identity(model, spec, dtype="auto")


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"num_hidden_layers": 8}, "num_hidden_layers"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"num_experts": 8}, "num_experts"),
        ({"sliding_window": 32}, "sliding_window"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization"),
        ({"text_config": {"intermediate_size": 256}}, "intermediate_size"),
        ({"transformer_layer_config": {"head_dim": 32}}, "head_dim"),
    ],
)
def test_a_different_shape_under_the_same_name_is_reported(write_config, changes, key):
    first, second = write_config("a/tiny"), write_config("b/tiny", **changes)
    measured = build_identity(first, first)
    assert find_differences(measured, build_identity(second, first)) == [f"model.{key}"]
    assert find_differences(measured, build_identity(first, second)) == [f"drafter.{key}"]


def test_names_aliases_and_explicit_defaults_are_not_differences(write_config):
    defaults = {"head_dim": 16, "num_key_value_heads": 4, "draft_vocab_size": 128}
    first = write_config("first")
    second = write_config("second", **defaults, sliding_window=32, use_sliding_window=False)
    assert not find_differences(
        build_identity(first, first), build_identity(second, second, "Eagle")
    )
    measured = build_identity(first, None, "MTP")
    assert not find_differences(measured, build_identity(second, second, "MTP"))
    assert find_differences(measured, build_identity(first, first)) == ["drafter.decoding_type"]


def test_conversion_at_load_time_differs_from_16_bits_and_keeps_a_checkpoints_scheme(write_config):
    plain, fp8 = write_config("a"), write_config("b", quantization_config={"quant_method": "fp8"})
    for model, expected in [(plain, ["model.quantization"]), (fp8, [])]:
        converted = build_model_identity(model, None, quantization="fp8")
        assert find_differences(build_model_identity(model, None), converted) == expected


def test_modelopt_quantization_is_read_from_its_own_file(write_config, tmp_path):
    first, second = write_config("first"), write_config("second")
    (tmp_path / "second/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert find_differences(build_identity(first), build_identity(second)) == ["model.quantization"]


def test_a_builtin_head_has_a_shape(write_config):
    identity = build_identity(write_config("tiny"), "builtin:smollm2-135m")
    assert identity["drafter.hidden_size"] == "576"


def test_names_are_compared_where_a_shape_is_unknown(write_config):
    measured = build_identity(write_config("a/tiny"))
    assert not find_differences(measured, build_identity(write_config("b/tiny", {})))
    assert find_differences(measured, build_identity(write_config("b/other", {}))) == ["model"]


def test_tune_compares_shapes_and_an_explicit_dtype(write_config, tmp_path):
    first, deeper = write_config("a/tiny"), write_config("b/tiny", num_hidden_layers=8)
    path, renamed = tmp_path / "profile.json", write_config("renamed")
    timings = [{"shape": (1, 0, None), "context_len": 8, "step_ms": 1}]
    Profile(identity=build_identity(first, first) | {"device": "H100"}, timings=timings).save(path)

    def load(model, head, **base):
        spec = {"decoding_type": "Eagle3", "speculative_model": head, "max_draft_len": 2}
        return load_measurements(path, model, None, {"speculative_config": spec, **base})

    assert load(renamed, renamed, dtype="auto").device == "H100"
    with pytest.raises(ValueError, match=r"model\.num_hidden_layers '3', not '8'"):
        load(deeper, first)
    with pytest.raises(ValueError, match=r"drafter\.num_hidden_layers '3', not '8'"):
        load(first, deeper)
    with pytest.raises(ValueError, match="dtype 'bfloat16', not 'float32'"):
        load(first, first, dtype="float32")
    path.write_text("[" * 100_000)
    with pytest.raises(ValueError, match=r"profile\.json is not"):
        load(first, first)
