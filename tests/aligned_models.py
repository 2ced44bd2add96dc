"""A tiny target, and an MTP head that often predicts its tokens without training."""

import torch
from safetensors.torch import save_file

from tests import tiny_models


def write_aligned_models(directory, num_modules=1, **config):
    """Copy the target's first layer into the head, and scale down the target's later layers."""
    target = tiny_models.write_target(directory / "target", **config)
    weights = tiny_models.read_tensors(target)
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")) and ".0." not in name:
            weights[name] *= 0.2
    save_file(weights, target / "model.safetensors", metadata={"format": "pt"})

    head = tiny_models.write_mtp_head(directory / "head", target, num_modules=num_modules)
    tensors, width = tiny_models.read_tensors(head), weights["model.norm.weight"].numel()
    for index in range(num_modules):
        prefix = f"model.mtp_layers.{index}."
        for name, tensor in weights.items():
            if name.startswith("model.layers.0."):
                tensors[name.replace("model.layers.0.", prefix)] = tensor.clone()
        scale = weights["model.embed_tokens.weight"].square().mean().sqrt()
        tensors[prefix + "input_proj.weight"][:, :width] *= 0.1
        tensors[prefix + "input_proj.weight"][:, width:] = torch.eye(width) * scale
        tensors[prefix + "token_layernorm.weight"].fill_(1)
        tensors[prefix + "final_layernorm.weight"] = weights["model.norm.weight"].clone()
    save_file(tensors, head / "model.safetensors", metadata={"format": "pt"})
    return target, head
