"""The GEMM kernel and the linear methods, against torch in float64."""

import functools

import pytest
import torch
from torch.nn import functional

from tests.tensor_assertions import assert_relative_error
from trtllm_dyndraft.layers.linear import Linear, create_linear_method
from trtllm_dyndraft.layers.linear_method import TritonLinearMethod, UnquantizedLinearMethod
from trtllm_dyndraft.layers.quantization.fp8 import Fp8LinearMethod

pytest.importorskip("triton")
from trtllm_dyndraft.ops.triton import gemm
from trtllm_dyndraft.ops.triton.quantization import quantize_fp8


@functools.cache
def create_operands(M, N, K):
    torch.manual_seed(0)
    return torch.randn(M, K).half(), (torch.randn(N, K) / K**0.5).half(), torch.randn(N).half()


@functools.cache
def quantize_cached(tensor, device):
    """The interpreter runs one program per row, so the modes of a shape share the result."""
    return quantize_fp8(tensor.to(device))


def dequantize_fp8(values, scales):
    return (values.float() * scales[:, None]).cpu().double()


def apply_gate(gate_up):
    gate, up = gate_up.chunk(2, 1)
    return functional.silu(gate) * up


@pytest.mark.parametrize("mode", ["plain", "gated", "split_k"])
@pytest.mark.parametrize(("M", "N", "K"), [(1, 256, 512), (37, 96, 208), (130, 160, 64)])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_gemm_matches_torch(device, mode, M, N, K, is_fp8):
    x, weight, bias = create_operands(M, N, K)
    x_fp64, weight_fp64, weight_scales = x.double(), weight.double(), None
    if is_fp8:
        x_fp64 = dequantize_fp8(*quantize_cached(x, device))
        weight, weight_scales = quantize_cached(weight, device)
        weight_fp64 = dequantize_fp8(weight, weight_scales)
        # E4M3 has four significant bits, and the interpreter rounds to them inaccurately.
        assert_relative_error(x_fp64, x.double(), 0.04 if device.type == "cuda" else 0.1)
    expected = x_fp64 @ weight_fp64.T + bias
    if mode == "gated":
        expected = apply_gate(expected)
    config = gemm.select_gemm_config(min(M, 64), expected.shape[1], K, mode, weight.itemsize, 8)
    out = torch.full((config.split_k, *expected.shape), torch.nan, device=device)
    tensors = [None if t is None else t.to(device) for t in (x, weight, weight_scales, bias)]
    actual = gemm.launch_gemm(*tensors, out, config, mode).sum(0)
    assert_relative_error(actual, expected, 2e-3 if is_fp8 else 1e-4)


@pytest.mark.parametrize(
    ("create_method", "dtype", "M", "tolerance"),
    [
        (functools.partial(create_linear_method, quantize=False), torch.float32, 3, 1e-5),
        (UnquantizedLinearMethod, torch.float32, 3, 1e-5),
        (TritonLinearMethod, torch.float16, 3, 2e-3),
        (TritonLinearMethod, torch.float16, 130, 2e-3),
        (Fp8LinearMethod, torch.float16, 3, 0.2),
    ],
    ids=["default", "torch", "triton", "triton_fallback", "fp8"],
)
def test_linear_methods_match_torch(device, create_method, dtype, M, tolerance):
    x, weight, bias = create_operands(M, 32, 64)
    expected = x.double() @ weight.double().T + bias
    x, weight, bias = (tensor.to(device, dtype) for tensor in (x, weight, bias))
    linear = Linear(create_method(weight), bias)
    assert_relative_error(linear(x, out=x.new_empty(M, 32)), expected, tolerance)
    assert_relative_error(linear.forward_gated(x), apply_gate(expected), tolerance)
    assert_relative_error(linear.forward_split_k(x).view(-1, M, 32).sum(0), expected, tolerance)


def test_fp8_never_falls_back_to_cublas():
    for mode in ("plain", "gated", "split_k"):
        assert all(gemm.select_gemm_config(M, 4096, 14336, mode, 1, 132) for M in range(1, 600))
