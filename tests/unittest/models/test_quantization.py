"""Quantised checkpoints that each format's own tool wrote (see record_quantized.py)."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import tiny_models
from tests.engine_helpers import generate_greedy, get_output_tokens, start_llm, sum_draft_counts
from tests.unittest.models.harness import assert_close, compute_logits, load_target
from tests.unittest.models.record_quantized import FIXTURES, TOKENS, WRITERS
from trtllm_dyndraft import DraftTargetDecodingConfig, Eagle3DecodingConfig, MTPDecodingConfig

Q_PROJ = "model.layers.0.self_attn.q_proj"
STATIC, INT4 = "compressed_tensors_static", "compressed_tensors_int4"


def copy_fixture(name, tmp_path, tensors=None, **settings):
    """Return a copy with changed tensors, of which None is deleted, and changed `settings`."""
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    changed = tiny_models.read_tensors(directory) | (tensors or {})
    save_file({k: v for k, v in changed.items() if v is not None}, directory / "model.safetensors")
    if (path := directory / "hf_quant_config.json").exists():
        stored = json.loads(path.read_text())["quantization"]
        path.write_text(json.dumps({"quantization": stored | settings}))
        return directory
    stored = tiny_models.read_config(directory)["quantization_config"]
    return tiny_models.edit_config(directory, quantization_config=stored | settings)


def read_expected_logits(name):
    return load_file(FIXTURES / name / "expected.safetensors")["logits"]


def build_groups(**weights):
    defaults = {"type": "float", "num_bits": 8, "strategy": "channel"}
    return {"group_0": {"weights": defaults | weights}}


@pytest.mark.parametrize("name", WRITERS)
def test_logits_match_the_tools_own_dequantization(name):
    assert_close(compute_logits(load_target(FIXTURES / name), TOKENS), read_expected_logits(name))
    assert compute_logits(load_target(FIXTURES / name, dummy=True), TOKENS).isfinite().all()


@pytest.mark.parametrize("name", ["modelopt_tensor", "modelopt_channel"])
@pytest.mark.parametrize("source", ["config.json", "hf_quant_config.json"])
def test_either_of_modelopts_configs_is_enough(tmp_path, name, source):
    directory = copy_fixture(name, tmp_path)
    if source == "config.json":
        (directory / "hf_quant_config.json").unlink()
    else:
        tiny_models.edit_config(directory, quantization_config=None)
    assert_close(compute_logits(load_target(directory), TOKENS), read_expected_logits(name))


def test_a_fused_layer_may_have_an_unquantized_part(tmp_path):
    stored = tiny_models.read_tensors(FIXTURES / STATIC)
    weight = stored[f"{Q_PROJ}.weight"].float() * stored[f"{Q_PROJ}.weight_scale"]
    tensors = {name: None for name in stored if Q_PROJ in name} | {f"{Q_PROJ}.weight": weight}
    target = load_target(copy_fixture(STATIC, tmp_path, tensors))
    assert_close(compute_logits(target, TOKENS), read_expected_logits(STATIC))


def test_gptq_version_2_stores_zero_points_without_an_offset(tmp_path):
    stored = tiny_models.read_tensors(FIXTURES / "gptq")
    tensors = {name: stored[name] + 0x11111111 for name in stored if name.endswith("qzeros")}
    target = load_target(copy_fixture("gptq", tmp_path, tensors, checkpoint_format="gptq_v2"))
    assert_close(compute_logits(target, TOKENS), read_expected_logits("gptq"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("modelopt_tensor", {"quant_algo": "NVFP4"}, "hf_quant_config.json.*quant_algo='NVFP4'"),
        ("modelopt_tensor", {"kv_cache_quant_algo": "INT8"}, "kv_cache_quant_algo='INT8'"),
        ("modelopt_tensor", {"quant_algo": None}, "q_proj.weight as torch.float8_e4m3fn"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "version='gemv'"),
        ("awq", {"group_size": 32}, r"scales has the shape \[2, 64\], but the model needs \[1, 64"),
        ("gptq", {"bits": 8}, "bits=8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("qwen_block", {"fmt": "e5m2"}, "fmt='e5m2'"),
        ("qwen_block", {"weight_block_size": [32, 32]}, "weight_scale_inv has the shape"),
        (STATIC, {"format": "int-quantized"}, "format='int-quantized'"),
        (STATIC, {"config_groups": build_groups(type="int")}, "type='int' num_bits=8"),
        (STATIC, {"config_groups": build_groups()}, r"weight_scale has the shape \[1\]"),
        (STATIC, {"transform_config": {"config_groups": {}}}, "transform_config="),
        (STATIC, {"sparsity_config": {"format": "sparse-bitmask"}}, "format='sparse-bitmask'"),
    ],
)
def test_an_unsupported_scheme_is_named(tmp_path, name, settings, message):
    with pytest.raises(ValueError, match=message):
        load_target(copy_fixture(name, tmp_path, **settings))


@pytest.mark.parametrize(
    ("name", "tensor_name", "tensor"),
    [
        (STATIC, f"{Q_PROJ}.weight_scale", None),
        (STATIC, f"{Q_PROJ}.weight_scale", torch.ones(2)),
        (STATIC, f"{Q_PROJ}.weight_scale", torch.tensor(torch.nan)),
        (STATIC, f"{Q_PROJ}.input_scale", None),
        (STATIC, f"{Q_PROJ}.weight_zero_point", torch.ones(1)),
        (STATIC, f"{Q_PROJ}.weight", torch.ones(64, 32).to(torch.float8_e5m2)),
        (STATIC, "model.layers.0.self_attn.v_scale", None),
        ("modelopt_tensor", f"{Q_PROJ}.pre_quant_scale", torch.ones(32)),
        ("modelopt_tensor", "model.layers.0.self_attn.k_proj.k_scale", None),
        (f"{INT4}_asymmetric", f"{Q_PROJ}.weight_zero_point", None),
        (INT4, f"{Q_PROJ}.weight_packed", torch.ones(64, 4)),
        ("gptq", f"{Q_PROJ}.g_idx", None),
        ("gptq", f"{Q_PROJ}.g_idx", torch.full([32], 2)),
        ("gptq", f"{Q_PROJ}.bias", torch.ones(64)),
    ],
)
def test_a_missing_or_invalid_tensor_is_named(tmp_path, name, tensor_name, tensor):
    with pytest.raises(ValueError, match=tensor_name):
        load_target(copy_fixture(name, tmp_path, {tensor_name: tensor}))


def test_conversion_rounds_each_output_channel_of_the_decoder_layers(tmp_path):
    directory = tiny_models.write_target(tmp_path, "qwen2", num_hidden_layers=1)
    reference = tiny_models.load_reference(directory).requires_grad_(False)
    for name, weight in reference.named_parameters():
        if name.endswith("_proj.weight"):
            scales = weight.abs().amax(1, keepdim=True) / 448
            weight.copy_((weight / scales).to(torch.float8_e4m3fn).float() * scales)
    logits = compute_logits(load_target(directory, quantization="fp8"), TOKENS)
    assert_close(logits, reference(TOKENS[None]).logits[0])


def test_conversion_keeps_fp8_and_rejects_int4():
    target = load_target(FIXTURES / "qwen_block", quantization="fp8")
    assert_close(compute_logits(target, TOKENS), read_expected_logits("qwen_block"))
    with pytest.raises(ValueError, match=r"quantization='fp8'.*INT4 \(awq\)"):
        load_target(FIXTURES / "awq", quantization="fp8")


@pytest.mark.parametrize("drafter", ["eagle3", "mtp", "model"])
def test_speculation_does_not_change_the_output_of_a_quantized_target(tmp_path, drafter):
    target, prompts = FIXTURES / STATIC, [TOKENS.tolist(), [3]]
    if drafter == "eagle3":  # Both heads share the target's embedding and LM head.
        options = {"aux_layer_ids": (0, 0, 0), "draft_vocab_size": 24, "own_lm_head": False}
        head = tiny_models.write_eagle3_head(tmp_path, target, **options)
        spec = Eagle3DecodingConfig(speculative_model=head, max_draft_len=3)
    elif drafter == "mtp":
        head = tiny_models.write_mtp_head(tmp_path, target)
        spec = MTPDecodingConfig(speculative_model=head, max_draft_len=3)
    else:
        spec = DraftTargetDecodingConfig(speculative_model=FIXTURES / "awq", max_draft_len=3)
    outputs, options = [], {"max_batch_size": 2}
    for config in (None, spec):
        with start_llm(target, config, **options) as llm:
            outputs.append(get_output_tokens(generate_greedy(llm, prompts, 40)))
            num_drafted, _ = sum_draft_counts(llm.get_stats())
    assert outputs[0] == outputs[1]
    assert num_drafted > 0
