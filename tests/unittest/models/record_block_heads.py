"""Record the logits that the authors' packages give for seeded tiny DFlash and DSpark heads.

The tests compare with the recording, so they do not need those packages. Record again after a
change to the weights in tests/tiny_models.py:

    pip install dflash==0.1.0 speculators==0.9.0  # in an environment of their own
    git clone https://github.com/deepseek-ai/DeepSpec  # at afdfa7c
    PYTHONPATH=DeepSpec python -m tests.unittest.models.record_block_heads
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.tiny_models import (
    load_reference,
    read_config,
    read_tensors,
    write_block_head,
    write_target,
)

RECORDING = Path(__file__).with_name("block_head_logits.safetensors")
TOKENS = torch.arange(24) ** 3 % 127
ANCHORS = [1, 17]


def get_sliding_layer(window, **settings):
    layer_types = ["sliding_attention", "full_attention"]
    return {
        "use_sliding_window": True,
        "sliding_window": window,
        "layer_types": layer_types,
    } | settings


# speculators' training measures a window from the anchor, and inference engines from each row.
# Its cases therefore have a window that covers the context, and check the causality in a block.
HEADS = {
    "z-lab": ("DFlashDraftModel", {"aux_layer_ids": (3, 0, 1)}),
    "z-lab default layers": ("DFlashDraftModel", {"target_layer_ids": None}),
    "z-lab scales": (
        "DFlashDraftModel",
        {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 4.0},
    ),
    "z-lab window": ("DFlashDraftModel", {"layer": get_sliding_layer(9)}),
    "z-lab non-causal window": (
        "DFlashDraftModel",
        {"layer": get_sliding_layer(9, is_causal=False)},
    ),
    "z-lab causal": ("DFlashDraftModel", {"layer": {"is_causal": True}}),
    "z-lab dflash2": ("DFlash2DraftModel", {}),
    "speculators dflash": ("dflash", {"layer": {"model_type": "llama"}, "draft_vocab_size": 96}),
    "speculators window": ("dflash", {"layer": get_sliding_layer(30)}),
    "speculators dflash2": ("dflash2", {"layer": get_sliding_layer(30)}),
    "speculators dspark": ("dspark", {"draft_vocab_size": 96}),
    "speculators fill-in dspark": ("dspark", {"sample_from_anchor": False}),
    "DeepSpec dspark": ("Qwen3DSparkModel", {"aux_layer_ids": (-1, 1, 3)}),
    "DeepSpec dflash": ("Qwen3DSparkModel", {"markov_rank": 0}),
}


def write_recorded_target(directory):
    return write_target(directory, num_hidden_layers=6)


def record_zlab_logits(directory, target, hidden_states, anchor):
    from dflash import model as dflash

    head = getattr(dflash, read_config(directory)["architectures"][0]).from_pretrained(directory)
    block = torch.tensor([[TOKENS[anchor]] + [head.mask_token_id] * (head.block_size - 1)])
    scale = head.config.dflash_config.get("input_embedding_scale", 1)
    hidden = head(
        position_ids=torch.arange(anchor + head.block_size)[None],
        noise_embedding=target.model.embed_tokens(block) * scale,
        target_hidden=dflash.extract_context_feature(hidden_states, head.target_layer_ids)[
            :, :anchor
        ],
    )[0, 1:]
    logits = head.compute_logits(hidden, target.lm_head)
    if not hasattr(head, "candidate_selector"):
        return logits
    # Each row is a block of its own, so that its parent is given. The result is normalized.
    parents = TOKENS[anchor : anchor + len(hidden)]
    _, ids, probs = head.candidate_selector.select(hidden[:, None], logits[:, None], parents, 1.0)
    return torch.zeros_like(logits).scatter(1, ids[:, 0], probs[:, 0]).log()


def record_speculators_logits(directory, target, hidden_states, anchor):
    from speculators import SpeculatorModel, SpeculatorModelConfig

    config = SpeculatorModelConfig.from_pretrained(directory)
    config.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.registry[config.speculators_model_type](config).eval()
    assert not head.load_state_dict(read_tensors(directory), strict=False).unexpected_keys
    head.load_verifier_weights()
    hidden, logits, *_ = head._backbone_forward(
        torch.cat([hidden_states[index] for index in head.target_layer_ids], dim=-1),
        input_ids=TOKENS[None],
        loss_mask=torch.arange(len(TOKENS))[None] == anchor,
        verifier_last_hidden_states=hidden_states[-1],
        document_ids=torch.zeros_like(TOKENS[None]),
        max_anchors=1,
    )
    hidden, logits = (x[:, 0 if config.sample_from_anchor else 1 :] for x in (hidden, logits))
    parents = TOKENS[None, anchor : anchor + hidden.shape[1]]
    if hasattr(head, "markov_head"):
        logits += head.markov_head.block_bias(prev_token_ids=parents, hidden_states=hidden)
    if hasattr(head, "candidate_selector"):
        ids, scores = head.candidate_selector.select(logits, hidden, parents)
        logits = torch.full_like(logits, -torch.inf).scatter(2, ids, scores)
    return logits[0]


def record_deepspec_logits(directory, target, hidden_states, anchor):
    from deepspec.modeling.dspark import Qwen3DSparkModel, extract_context_feature

    head = Qwen3DSparkModel.from_pretrained(directory)
    block = torch.tensor([[TOKENS[anchor]] + [head.mask_token_id] * (head.block_size - 1)])
    context = extract_context_feature(hidden_states, head.target_layer_ids)[:, :anchor]
    hidden = head._forward_backbone(
        position_ids=torch.arange(anchor + head.block_size)[None],
        noise_embedding=head.embed_tokens(block),
        target_hidden_states=context,
        is_causal=False,
    )[0]
    parents = TOKENS[anchor : anchor + len(hidden)]
    return head.sample_draft_token_step(head.compute_logits(hidden), prev_token_ids=parents)[1]


@torch.no_grad()
def record_logprobs(name, directory, target):
    """Return the [anchors, drafts, draft vocab] log-probabilities under teacher forcing."""
    record_logits = {
        "z-lab": record_zlab_logits,
        "speculators": record_speculators_logits,
        "DeepSpec": record_deepspec_logits,
    }[name.split()[0]]
    hidden_states = target(TOKENS[None], output_hidden_states=True).hidden_states
    logits = [record_logits(directory, target, hidden_states, anchor) for anchor in ANCHORS]
    return torch.stack(logits).log_softmax(-1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        target = write_recorded_target(Path(root, "target"))
        recording = {
            name: record_logprobs(
                name,
                write_block_head(Path(root, name), target, kind, **options),
                load_reference(target),
            )
            for name, (kind, options) in HEADS.items()
        }
    save_file(recording, RECORDING)
