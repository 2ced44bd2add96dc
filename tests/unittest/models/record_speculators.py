"""Record the logits that the `speculators` package gives for seeded tiny EAGLE-3 heads.

The tests compare with the recording, so they do not need that package. Record again after a change
to the weights in tests/tiny_models.py:

    pip install speculators==0.9.0  # in an environment of its own
    python -m tests.unittest.models.record_speculators
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.tiny_models import load_reference, read_tensors, write_eagle3_head, write_target

RECORDING = Path(__file__).with_name("speculators_logits.safetensors")
TOKENS = torch.arange(24) ** 3 % 127
ROOTS = [0, 7, 19]  # a draft starts at each of these positions
NUM_STEPS = 3
HEADS = {
    "plain": {},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "fc_norm_and_norm_output": {"fc_norm": True, "norm_output": True},
    "qwen3_layer": {"model_type": "qwen3", "rope_theta": 1e6, "rms_norm_eps": 1e-3},
    "own_embedding": {"own_embedding": True},
    "borrowed_lm_head": {"own_lm_head": False},
    "full_vocabulary": {"own_lm_head": False, "draft_vocab_size": 128},
    "two_layers_captured": {"aux_layer_ids": (0, 2)},
}


def write_recorded_target(directory):
    return write_target(directory, num_hidden_layers=4)


@torch.no_grad()
def record_logits(target, directory):
    """Return the [roots, steps, draft vocab] logits under teacher forcing."""
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    config = Eagle3SpeculatorConfig.from_pretrained(directory)
    config.transformer_layer_config._attn_implementation = "eager"
    # from_pretrained would leave what the checkpoint lacks uninitialised, not take the target's.
    head = Eagle3DraftModel(config).eval()
    assert not head.load_state_dict(read_tensors(directory), strict=False).unexpected_keys
    head.load_verifier_weights()
    hidden = load_reference(target)(TOKENS[None, :-1], output_hidden_states=True).hidden_states
    logits = []
    head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, ROOTS]))
    head(
        hidden_states=torch.cat([hidden[index] for index in head.target_layer_ids], dim=-1),
        input_ids=TOKENS[None, 1:],
        document_ids=torch.zeros_like(TOKENS[None, 1:]),
        ttt_steps=NUM_STEPS,
    )
    return torch.stack(logits, dim=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        target = write_recorded_target(Path(root, "target"))
        recording = {
            name: record_logits(
                target, write_eagle3_head(Path(root, name), target, "speculators", **options)
            )
            for name, options in HEADS.items()
        }
    save_file(recording, RECORDING)
