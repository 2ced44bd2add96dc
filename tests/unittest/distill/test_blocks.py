"""A block head computes the same logits in training as it does in the engine after an export."""

import pytest
import torch

from tests.tiny_models import VOCAB_SIZE, create_random_tensors, load_reference, write_target
from tests.unittest.models import harness
from trtllm_dyndraft.distill.batch import PackedBatch
from trtllm_dyndraft.distill.blocks import draft_blocks
from trtllm_dyndraft.distill.target import FrozenTarget, record_transformers_states
from trtllm_dyndraft.distill.trainable_head import HEAD_CLASSES


@pytest.mark.parametrize(("kind", "num_layers"), [("dflash", 2), ("dspark", 8)])
@torch.no_grad()
def test_each_block_equals_the_engines_block_at_its_anchor(tmp_path, kind, num_layers):
    directory = write_target(tmp_path / "target", num_hidden_layers=num_layers)
    model = load_reference(directory)
    target = FrozenTarget.from_transformers(model)
    target.lm_head_weight = target.lm_head_weight.bfloat16().float()  # as a DSpark head stores it
    head = HEAD_CLASSES[kind](target, 64, torch.arange(1, VOCAB_SIZE, 3))
    shapes = {name: parameter.shape for name, parameter in head.weights.stored_tensors.items()}
    for name, tensor in create_random_tensors(shapes, seed=3).items():
        head.weights.stored_tensors[name].copy_(tensor.bfloat16())
    head.weights.input_scales["fc.weight"] = 0.5 ** (torch.arange(shapes["fc.weight"][1]) % 4)
    head.save_checkpoint(tmp_path / "head")
    engine_target = harness.load_target(directory)
    engine_target.lm_head = lambda x: x @ target.lm_head_weight.T
    engine_head = harness.load_dflash(tmp_path / "head", engine_target)

    sequences = [harness.TOKENS[:9], harness.TOKENS[9:14], harness.TOKENS[14:]]
    samples = [record_transformers_states(model, tokens.tolist()) for tokens in sequences]
    batch = PackedBatch.from_samples(samples, target.embedding)
    anchors = torch.tensor([1, 3, 15, 30])  # The middle sequence has no anchor.
    outputs = draft_blocks(head, batch, anchors, 4)
    for anchor, output in zip(anchors.tolist(), outputs, strict=True):
        logits = head.compute_logits(output, batch.tokens[anchor : anchor + 4], head.token_ids)
        tokens, position = (sequences[0], anchor) if anchor < 9 else (sequences[2], anchor - 14)
        expected = harness.compute_block_logits(engine_head, engine_target, tokens, position, 4)
        harness.assert_close(logits, expected)
