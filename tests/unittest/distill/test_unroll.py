"""A head computes the same drafts in training as it does in the engine after an export."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny_models import VOCAB_SIZE, create_random_tensors, load_reference, write_target
from tests.unittest.models import harness
from trtllm_dyndraft.distill.batch import PackedBatch
from trtllm_dyndraft.distill.corpus import TrainingSample
from trtllm_dyndraft.distill.target import FrozenTarget, record_transformers_states
from trtllm_dyndraft.distill.trainable_head import HEAD_CLASSES
from trtllm_dyndraft.distill.unroll import DraftUnroller


@pytest.mark.parametrize("num_layers", [2, 8])
@pytest.mark.parametrize(
    ("kind", "load_head"), [("eagle3", harness.load_eagle3), ("mtp", harness.load_mtp)]
)
@torch.no_grad()
def test_each_chain_equals_the_engines_draft_from_its_root(tmp_path, num_layers, kind, load_head):
    directory = write_target(tmp_path / "target", num_hidden_layers=num_layers)
    model = load_reference(directory)
    target = FrozenTarget.from_transformers(model)
    head = HEAD_CLASSES[kind](target, 64, torch.arange(1, VOCAB_SIZE, 3))
    shapes = {name: parameter.shape for name, parameter in head.weights.stored_tensors.items()}
    for name, tensor in create_random_tensors(shapes, seed=3).items():
        head.weights.stored_tensors[name].copy_(tensor.bfloat16())
    if kind == "eagle3":  # Powers of two are exact in bfloat16.
        head.weights.input_scales["fc.weight"] = 0.5 ** (torch.arange(shapes["fc.weight"][1]) % 4)
    head.save_checkpoint(tmp_path / "head")
    engine_target = harness.load_target(directory)
    engine_head = load_head(tmp_path / "head", engine_target)

    sequences = [harness.TOKENS[:9], harness.TOKENS[9:14], harness.TOKENS[14:]]
    samples = [record_transformers_states(model, tokens.tolist()) for tokens in sequences]
    chains = DraftUnroller(head, PackedBatch.from_samples(samples, target.embedding))
    logits = {0: [], 4: [], 14: [], 30: []}  # No chain of the middle sequence continues.
    for _ in range(3):
        outputs = dict(zip(chains.roots.tolist(), chains.run_step(), strict=True))
        for root, step_logits in logits.items():
            step_logits.append(model.lm_head(outputs[root])[head.token_ids])
        chains.keep_chains(torch.isin(chains.roots, torch.tensor(list(logits))))

    for root, step_logits in logits.items():
        tokens, position = (sequences[0], root) if root < 9 else (sequences[2], root - 14)
        expected = harness.compute_draft_logits(engine_head, engine_target, tokens, position, 3)
        harness.assert_close(torch.stack(step_logits), expected)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 30))
def test_contexts_cover_the_batch_and_only_the_first_is_concatenated(lengths, long_context_len):
    samples = [TrainingSample(torch.arange(n), torch.zeros(n, 4, 1)) for n in lengths]
    batch = PackedBatch.from_samples(samples, torch.empty(0), long_context_len)
    first, *others = batch.contexts
    assert [i for context in batch.contexts for i in context] == list(range(sum(lengths)))
    assert len(first) >= min(long_context_len, sum(lengths))
    assert [len(context) for context in others] == lengths[len(lengths) - len(others) :]
    expected = [n for n in lengths for _ in range(n)]
    assert (batch.offsets + batch.num_remaining + 1).tolist() == expected
