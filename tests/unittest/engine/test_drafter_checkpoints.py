"""With each kind of drafter checkpoint, the output is transformers' and drafts are accepted."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.aligned_models import write_aligned_models
from tests.engine_helpers import force_draft_lens, generate_greedy, start_llm, sum_draft_counts
from tests.tiny_models import edit_config, load_reference, read_config, read_tensors, write_target
from tests.trained_models import generate_toy_text
from tests.unittest.engine.test_lossless import assert_greedy
from trtllm_dyndraft import DraftTargetDecodingConfig, MTPDecodingConfig

PROMPTS = [generate_toy_text(0, 40), generate_toy_text(1, 23)]
LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"


def measure_acceptance(target, spec, steps=(3,), prompts=PROMPTS):
    """Check the greedy output, and return the fraction of draft tokens that were accepted."""
    with start_llm(target, spec, max_num_tokens=48, max_batch_size=2) as llm:
        force_draft_lens(llm, steps)
        assert_greedy(target, prompts, generate_greedy(llm, prompts, 24))
        drafted_count, accepted_count = sum_draft_counts(llm.get_stats())
    return accepted_count / drafted_count


def copy_checkpoint(source, destination, **changes):
    return edit_config(shutil.copytree(source, destination), **changes)


def resize_vocabulary(source, destination, vocab_size):
    """Copy a model. Its extra token ids have zero weights."""
    tensors = read_tensors(copy_checkpoint(source, destination, vocab_size=vocab_size))
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name] = functional.pad(tensors[name], (0, 0, 0, vocab_size - len(tensors[name])))
    save_file(tensors, destination / "model.safetensors", metadata={"format": "pt"})
    return destination


@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_equivalent_head_configs_have_equal_acceptance(trained, tmp_path, kind):
    head, spec = getattr(trained, kind), trained.config(kind)
    variants = [
        {"max_position_embeddings": 16, "model_type": "qwen2", "vocab_size": 136},
        {"sliding_window": 2, "use_sliding_window": False, "model_type": "qwen3"},
    ]
    if kind == "eagle3":
        layer_inputs = [index + 1 for index in read_config(head)["eagle_config"][LAYER_IDS_KEY]]
        variants.append({"eagle_config": None, LAYER_IDS_KEY: layer_inputs})
    expected = measure_acceptance(trained.target, spec)
    assert expected > 0.15
    for index, changes in enumerate(variants):
        variant = copy_checkpoint(head, tmp_path / str(index), **changes)
        acceptance = measure_acceptance(trained.target, spec.copy_with(speculative_model=variant))
        assert acceptance == expected, changes


def test_an_eagle3_head_drafts_past_its_sliding_window(trained, tmp_path):
    head = copy_checkpoint(trained.eagle3, tmp_path / "head", sliding_window=16)
    spec = trained.config().copy_with(speculative_model=head)
    assert measure_acceptance(trained.target, spec) > 0.15


def test_an_mtp_head_is_more_accurate_with_its_sliding_window(tmp_path):
    target, head = write_aligned_models(tmp_path, family="mistral", sliding_window=6)
    spec = MTPDecodingConfig(speculative_model=head, max_draft_len=3)
    with_window = measure_acceptance(target, spec, steps=[1])
    edit_config(head, sliding_window=None)
    assert with_window > 1.3 * measure_acceptance(target, spec, steps=[1]) > 0
    edit_config(head, sliding_window=6)
    assert measure_acceptance(target, spec, steps=[(3, 12), 0, (2, 5)]) > 0


@pytest.mark.parametrize("sliding_window", [None, 6])
def test_a_draft_model_drafts_past_its_context(tmp_path, sliding_window):
    target = write_target(tmp_path / "target", "mistral", sliding_window=sliding_window)
    model = copy_checkpoint(target, tmp_path / "draft", max_position_embeddings=16)
    spec = DraftTargetDecodingConfig(speculative_model=model, max_draft_len=3)
    long_prompts = [generate_toy_text(0, 170), generate_toy_text(1, 5)]
    assert measure_acceptance(target, spec, steps=[3, 0, 0, 2], prompts=long_prompts) == 1


@pytest.mark.parametrize(("draft_vocab_size", "is_tied"), [(120, False), (120, True), (160, True)])
def test_a_draft_model_may_have_another_vocabulary_size(tmp_path, draft_vocab_size, is_tied):
    """The prompts contain token ids that the smaller draft model does not have."""
    target = write_target(tmp_path / "target", tie_word_embeddings=is_tied)
    model = resize_vocabulary(target, tmp_path / "draft", draft_vocab_size)
    spec = DraftTargetDecodingConfig(speculative_model=model, max_draft_len=2)
    prompts = [[127, *range(index, 100, 4)] for index in range(2)]
    minimum_acceptance = 1 if draft_vocab_size > 128 else 0.3
    assert measure_acceptance(target, spec, prompts=prompts, steps=[2]) >= minimum_acceptance


@pytest.mark.parametrize("method", ["match", "standard", "block"])
@pytest.mark.parametrize("draft_vocab_size", [6, 12])
def test_samples_follow_the_target_with_another_vocabulary_size(tmp_path, draft_vocab_size, method):
    """The second output token is the first drafted one. transformers gives its distribution."""
    target = write_target(tmp_path / "target", vocab_size=8, num_hidden_layers=1)
    model = resize_vocabulary(target, tmp_path / "draft", draft_vocab_size)
    spec = DraftTargetDecodingConfig(
        speculative_model=model, max_draft_len=2, rejection_sample_method=method
    )
    prompt, temperature, sample_count = [7, 1], 4.0, 1500
    with start_llm(target, spec, max_seq_len=16, max_batch_size=512) as llm:
        result = generate_greedy(llm, [prompt], 4, n=sample_count, temperature=temperature, seed=0)[
            0
        ]
        drafted_count, accepted_count = sum_draft_counts(llm.get_stats())
    assert accepted_count > 0.3 * drafted_count > 0

    with torch.no_grad():
        logits = load_reference(target)(torch.tensor([[*prompt, i] for i in range(8)])).logits
    probabilities = (logits / temperature).softmax(-1)
    expected = sample_count * probabilities[0, -2] @ probabilities[:, -1]
    counts = torch.tensor([output.token_ids[1] for output in result.outputs]).bincount(minlength=8)
    assert ((counts - expected).square() / expected).sum() < 24.3  # chi-square, 7 dof, p = 0.001


def test_a_draft_model_with_another_tokenizer_is_rejected(tmp_path):
    target = write_target(tmp_path / "target")
    model = resize_vocabulary(target, tmp_path / "draft", 120)
    for directory, vocab in ((target, {"a": 0, "b": 1}), (model, {"b": 0, "a": 1})):
        (directory / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}}))
    with pytest.raises(ValueError, match=r"different vocabularies in tokenizer\.json"):
        start_llm(target, DraftTargetDecodingConfig(speculative_model=model, max_draft_len=2))
