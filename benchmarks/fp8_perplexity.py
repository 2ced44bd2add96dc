"""SmolLM2's perplexity on a text file, with the engine's FP8 rounding emulated on the CPU.

    python benchmarks/fp8_perplexity.py TEXT_FILE [NUM_TOKENS]

The engine's own decoder runs each arm in bfloat16, on windows of 512 tokens.
"""

import math
import sys
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoTokenizer

from trtllm_dyndraft.distill.precision import avoid_emulated_matmuls
from trtllm_dyndraft.layers.linear_method import LinearMethod
from trtllm_dyndraft.models.loader import load_decoder
from trtllm_dyndraft.ops.metadata import AttentionMetadata, QueryGroup
from trtllm_dyndraft.ops.reference.quantization import quantize_fp8

MODEL, WINDOW_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


class EmulatedFp8Method(LinearMethod):
    """Rounds each token's input to FP8, as the GPU does, before `method` multiplies it."""

    def __init__(self, method):
        self._method = method

    def apply(self, x, bias, out=None):
        return self._method.apply(quantize_fp8(x).dequantize(), bias, out)


def load_target(quantization):
    options = {"device": torch.device("cpu"), "dummy": False, "max_seq_len": WINDOW_SIZE}
    return load_decoder(MODEL, dtype="bfloat16", quantization=quantization, **options)


@torch.inference_mode()
def compute_perplexity(target, windows):
    config, positions, zero = target.config, torch.arange(WINDOW_SIZE), torch.tensor([0])
    shape = config.num_layers, 1, WINDOW_SIZE, 2, config.num_kv_heads, config.head_dim
    cache, losses = torch.zeros(shape, dtype=target.dtype), []
    group = QueryGroup(zero, zero, zero + WINDOW_SIZE, zero, WINDOW_SIZE)
    metadata = AttentionMetadata(zero[None].int(), positions * 0, positions, positions, (group,))
    for tokens in windows:
        logits = target.lm_head(target.forward(tokens, cache, metadata)[0])
        losses.append(functional.cross_entropy(logits[:-1].float(), tokens[1:]))
    return math.exp(torch.stack(losses).mean())


def measure_arms(windows):
    yield "bfloat16", compute_perplexity(load_target(None), windows)
    target = load_target("fp8")
    yield "FP8 weights", compute_perplexity(target, windows)
    for layer in target.layers:
        attention, mlp = layer.attention, layer.mlp
        for linear in (attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj):
            linear.method = EmulatedFp8Method(linear.method)
    yield "FP8 weights and activations", compute_perplexity(target, windows)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    max_tokens = int(sys.argv[2]) if sys.argv[2:] else 4096
    token_ids = AutoTokenizer.from_pretrained(MODEL).encode(Path(sys.argv[1]).read_text())
    all_windows = torch.tensor(token_ids[:max_tokens]).unfold(0, WINDOW_SIZE, WINDOW_SIZE)
    with avoid_emulated_matmuls(torch.device("cpu"), torch.bfloat16):
        for arm, perplexity in measure_arms(all_windows):
            print(f"{arm}: {perplexity:.3f} on {all_windows.numel()} tokens", flush=True)
