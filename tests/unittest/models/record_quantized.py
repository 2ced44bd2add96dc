"""Write tests/fixtures/quantized: one tiny model, quantised by each format's own tool.

Needs compressed-tensors, nvidia-modelopt, autoawq and auto-gptq. Each directory also gets the
logits of a float32 transformers model with the weights that the same tool dequantised.

    python -m tests.unittest.models.record_quantized [NAME ...]
"""

import importlib.util
import runpy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests import tiny_models

FIXTURES = Path(__file__).parents[2] / "fixtures" / "quantized"
TOKENS = torch.arange(1, 9) ** 2 % 31
SHAPE = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
GROUP_SIZE = 16
FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP_SIZE}


def get_linear_layers(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def write_compressed_tensors(model, directory, weights, activations=None, kv_cache=None):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        fake_quantize,
    )
    from compressed_tensors.quantization.utils import calculate_qparams

    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = QuantizationConfig(
        config_groups={"group_0": group}, ignore=["lm_head"], kv_cache_scheme=kv_cache
    )
    apply_quantization_config(model, config)
    dequantized = {}
    for name, layer in get_linear_layers(model).items():
        args, weight = layer.quantization_scheme.weights, layer.weight
        rows, columns = torch.atleast_2d(layer.weight_scale).shape
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        layer.weight_zero_point.copy_(zero_point.view_as(layer.weight_zero_point))
        dequantized[name] = fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, args)
    static_scales = {"input_scale": 0.01, "k_scale": 0.01, "v_scale": 0.02}
    for name, parameter in model.named_parameters():
        if scale := static_scales.get(name.split(".")[-1]):
            parameter.fill_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
    return dequantized


def write_modelopt(model, directory, config_name):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = mtq.update_quant_cfg_with_kv_cache_quant(
        getattr(mtq, config_name), mtq.FP8_KV_CFG["quant_cfg"]
    )
    mtq.quantize(model, config, lambda model: model(TOKENS[None]))
    layers = get_linear_layers(model)
    dequantized = {name: layer.weight_quantizer(layer.weight) for name, layer in layers.items()}
    export_hf_checkpoint(model, export_dir=directory)
    return dequantized


def write_block_fp8(model, directory):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer, tensors, dequantized = FineGrainedFP8HfQuantizer(config), model.state_dict(), {}
    for name, layer in get_linear_layers(model).items():
        tensors |= Fp8Quantize(quantizer).convert({f"{name}.weight": [layer.weight]})
        stored = {
            "weight$": [tensors[f"{name}.weight"]],
            "weight_scale_inv": [tensors[f"{name}.weight_scale_inv"]],
        }
        dequantized |= Fp8Dequantize(quantizer).convert(stored, full_layer_name=name)
    save_checkpoint(model, directory, tensors, config)
    return dequantized


def write_awq(model, directory):
    from transformers import AwqConfig

    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM  # Its __init__ needs an older transformers.
    from awq.utils.packing_utils import dequantize_gemm

    dequantized = {}
    for name, layer in get_linear_layers(model).items():
        scales, zeros = compute_int4_parameters(layer, torch.arange(layer.in_features))
        packed = WQLinear_GEMM.from_linear(layer, 4, GROUP_SIZE, False, scales.T, zeros.T)
        model.set_submodule(name, packed)
        tensors = packed.qweight, packed.qzeros, packed.scales.float()
        dequantized[name] = dequantize_gemm(*tensors, 4, GROUP_SIZE).T
    save_checkpoint(model, directory, model.state_dict(), AwqConfig(4, GROUP_SIZE))
    return dequantized


def write_gptq(model, directory):
    from transformers import GPTQConfig

    package = Path(importlib.util.find_spec("auto_gptq").origin).parent
    layer_class = runpy.run_path(package / "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    dequantized = {}
    for name, layer in get_linear_layers(model).items():
        order = torch.randperm(layer.in_features)  # activation order
        packed = layer_class(4, GROUP_SIZE, layer.in_features, layer.out_features, bias=True)
        group_indices = (order.argsort() // GROUP_SIZE).int()
        packed.pack(layer, *compute_int4_parameters(layer, order), group_indices)
        model.set_submodule(name, packed)
        packed.scales = packed.scales.float()
        dequantized[name] = packed(torch.eye(layer.in_features)).T
        packed.scales = packed.scales.half()
    config = GPTQConfig(4, group_size=GROUP_SIZE, desc_act=True, sym=False)
    save_checkpoint(model, directory, model.state_dict(), config)
    return dequantized


def compute_int4_parameters(layer, order):
    """Return [N, groups] scales and zero points, with which no value exceeds 4 bits."""
    groups = layer.weight[:, order].unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(2) / 5).half().float()
    return scales, torch.randint_like(scales, 5, 11)


def save_checkpoint(model, directory, tensors, quantization_config):
    model.config.quantization_config = quantization_config
    model.config.save_pretrained(directory)
    save_file({k: v.contiguous() for k, v in tensors.items()}, directory / "model.safetensors")


WRITERS = {
    "modelopt_tensor": partial(write_modelopt, config_name="FP8_DEFAULT_CFG"),
    "modelopt_channel": partial(write_modelopt, config_name="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "compressed_tensors_static": partial(
        write_compressed_tensors, weights=FP8, activations=FP8, kv_cache=FP8
    ),
    "compressed_tensors_dynamic": partial(
        write_compressed_tensors,
        weights=FP8 | {"strategy": "channel"},
        activations=FP8 | {"strategy": "token", "dynamic": True},
    ),
    "compressed_tensors_block": partial(
        write_compressed_tensors, weights=FP8 | {"strategy": "block", "block_structure": [16, 32]}
    ),
    "compressed_tensors_int4": partial(write_compressed_tensors, weights=INT4),
    "compressed_tensors_int4_asymmetric": partial(
        write_compressed_tensors, weights=INT4 | {"symmetric": False}
    ),
    "qwen_block": write_block_fp8,
    "awq": write_awq,
    "gptq": write_gptq,
}


@torch.no_grad()
def record_fixture(name):
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        tiny_models.write_target(source, **SHAPE)
        model, reference = (tiny_models.load_reference(source) for _ in range(2))
        for layer_name, weight in WRITERS[name](model, FIXTURES / name).items():
            reference.get_submodule(layer_name).weight.copy_(weight)
        logits = reference(TOKENS[None]).logits[0]
    save_file({"logits": logits}, FIXTURES / name / "expected.safetensors")
    (FIXTURES / name / "generation_config.json").unlink(missing_ok=True)


if __name__ == "__main__":
    for fixture_name in sys.argv[1:] or WRITERS:
        record_fixture(fixture_name)
