"""Guided outputs are valid, and independent of the drafter, the draft shape and the batch."""

import json
import re
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from tests import tiny_models
from tests.engine_helpers import force_draft_lens, get_output_tokens, start_llm, sum_draft_counts
from tests.guided_cases import (
    EOS,
    MARKER,
    SECOND_EOS,
    Record,
    create_mixed_batch,
    write_guided_models,
)
from trtllm_dyndraft import (
    DraftTargetDecodingConfig,
    GuidedDecodingParams,
    MTPDecodingConfig,
    NGramDecodingConfig,
    RequestError,
    SamplingParams,
)
from trtllm_dyndraft.engine import guided_decoder
from trtllm_dyndraft.engine.model_runner import ModelRunner

PROMPTS, PARAMS, VALIDATORS = create_mixed_batch()
PROMPT = [50, 60, 70]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_guided_models(tmp_path_factory.mktemp("guided"))


@pytest.fixture(scope="module")
def plain_llm(models):
    with start_llm(models[0], skip_tokenizer_init=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(plain_llm):
    return plain_llm.generate(PROMPTS, PARAMS, use_tqdm=False)


def start_speculative_llm(models, drafter, spec_options=None, **options):
    target, head = models
    shared = {"max_draft_len": 3, **(spec_options or {})}
    spec = {
        "mtp": MTPDecodingConfig(speculative_model=head, **shared),
        "model": DraftTargetDecodingConfig(speculative_model=target, **shared),
        "ngram": NGramDecodingConfig(**shared),
    }[drafter]
    return start_llm(target, spec, skip_tokenizer_init=False, **options)


def generate_guided(llm, guide, **settings):
    params = SamplingParams(guided_decoding=guide, **{"max_tokens": 80} | settings)
    return llm.generate(PROMPT, params).outputs


def assert_equal_outputs(actual, expected):
    assert get_output_tokens(actual) == get_output_tokens(expected)
    for results in zip(actual, expected, strict=True):
        for step, other in zip(*(result.outputs[0].logprobs for result in results), strict=True):
            assert step.keys() == other.keys()
            assert all(abs(step[token].logprob - other[token].logprob) < 1e-3 for token in step)


def test_every_guided_output_is_valid(expected):
    for result, validator in zip(expected, VALIDATORS, strict=True):
        if validator:
            assert result.outputs[0].finish_reason == "stop"
            assert validator(result.outputs[0].text)


def test_guided_requests_do_not_change_the_others(plain_llm, expected):
    assert_equal_outputs(plain_llm.generate(PROMPTS[3::4], PARAMS[3::4], False), expected[3::4])


@pytest.mark.parametrize(
    ("drafter", "overlap", "auto_options"),
    [
        ("mtp", True, {}),
        ("mtp", False, {"suffix_match": False}),
        ("model", True, {}),
        ("ngram", True, {}),
    ],
)
def test_outputs_equal_those_without_speculation(models, expected, drafter, overlap, auto_options):
    kv_cache_config = {"max_tokens": 160, "tokens_per_block": 8}
    with start_speculative_llm(
        models, drafter, disable_overlap_scheduler=not overlap, kv_cache_config=kv_cache_config
    ) as llm:
        force_draft_lens(llm, [3, (3, 12), 0, (1, 2), 1, (2, 30)], **auto_options)
        assert_equal_outputs(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)
        stats = llm.get_stats()
    assert stats[-1]["numPreemptions"] > 0
    assert sum_draft_counts(stats)[1] > 30


def test_a_batch_too_large_for_proposals_gives_the_same_outputs(models, expected, monkeypatch):
    monkeypatch.setattr(guided_decoder, "MAX_PROPOSING_REQUESTS", 2)
    with start_speculative_llm(models, "mtp", disable_overlap_scheduler=False) as llm:
        assert_equal_outputs(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)


def test_a_schedule_that_reaches_length_0_keeps_the_masks(models, expected, monkeypatch):
    monkeypatch.setattr(ModelRunner, "supports_cuda_graphs", True)  # A CPU then pads its shapes.
    schedule = {"draft_len_schedule": {3: 3, 5: 1}}
    with start_speculative_llm(
        models, "mtp", schedule, max_batch_size=8, disable_overlap_scheduler=False
    ) as llm:
        assert_equal_outputs(llm.generate(PROMPTS, PARAMS, use_tqdm=False), expected)
        stats = llm.get_stats()
    assert {entry["runtimeDraftLen"] for entry in stats if entry["usedCudaGraph"]} == {0, 1, 3}


def test_top_k_and_logprobs_apply_to_the_masked_logits(models, plain_llm):
    digits = list(b"0123456789")
    (output,) = generate_guided(plain_llm, {"regex": "[0-9]{20}"}, top_k=2, seed=0, logprobs=12)
    tokens = torch.tensor([PROMPT + output.token_ids[:19]])
    logits = tiny_models.load_reference(models[0])(tokens).logits[0, len(PROMPT) - 1 :, digits]
    for token, actual, row in zip(output.token_ids, output.logprobs, logits, strict=False):
        assert digits.index(token) in row.topk(2).indices
        assert sorted(actual) == digits
        values = [actual[digit].logprob for digit in digits]
        assert values == pytest.approx(row.log_softmax(0).tolist(), abs=1e-3)


@pytest.mark.parametrize("method", ["standard", "block"])
def test_rejection_sampling_has_the_masked_distribution(models, method):
    letters, num_samples = list(b"xyz"), 400
    settings = {"temperature": 4.0, "seed": 0, "n": num_samples, "max_tokens": 4}
    with start_speculative_llm(models, "mtp", {"rejection_sample_method": method}) as llm:
        bias = dict.fromkeys(b"xyzw", 20)  # Most drafts are allowed, and "w" is not.
        outputs = generate_guided(llm, {"regex": "-[xyz]{3}"}, logit_bias=bias, **settings)
        assert sum_draft_counts(llm.get_stats())[1] > num_samples / 4
    assert all(re.fullmatch("-[xyz]{3}", output.text) for output in outputs)
    tokens = torch.tensor([[*PROMPT, ord("-"), letter] for letter in letters])
    probs = (tiny_models.load_reference(models[0])(tokens).logits[..., letters] / 4).softmax(-1)
    joint = (probs[0, -2, :, None] * probs[:, -1]).flatten().double().detach()
    counts = Counter(output.text[1:3] for output in outputs)
    observed = [counts[first + second] for first in "xyz" for second in "xyz"]
    assert chisquare(observed, joint / joint.sum() * num_samples).pvalue > 1e-3


@pytest.mark.parametrize(
    ("drafter", "step", "max_steps"), [("mtp", 3, 8), ("ngram", 3, 7), ("mtp", (1, 33), 2)]
)
def test_forced_tokens_are_drafted(models, drafter, step, max_steps):
    text = "0123456789 QRSTUVWXYZ"
    with start_speculative_llm(models, drafter) as llm:
        force_draft_lens(llm, [step])
        assert generate_guided(llm, {"regex": text})[0].text == text
        assert len(llm.get_stats()) <= max_steps


def test_punctuation_that_the_schema_does_not_force_is_drafted(models):
    schema = {"const": dict.fromkeys("ghijklnopq", "z")}
    bias = dict.fromkeys(b" \t\r\n", -100)
    with start_speculative_llm(models, "ngram", {"max_draft_len": 16}) as llm:
        (output,) = generate_guided(llm, {"json": schema}, logit_bias=bias)
        assert json.loads(output.text) == schema["const"]
        assert len(llm.get_stats()) < len(output.token_ids) / 2


def test_json_object_gives_an_object(plain_llm):
    bias = {ord("}"): 30, ord("{"): 30}
    assert generate_guided(plain_llm, {"json_object": True}, logit_bias=bias)[0].text == "{}"


def test_lark_grammars_embed_schemas_and_special_tokens(plain_llm):
    grammar = f'start: <[{MARKER}]> %json {{"enum": [12, 34]}} <|marker|>'
    (output,) = generate_guided(plain_llm, {"grammar": grammar}, skip_special_tokens=False)
    assert re.match(r"<\|marker\|>\s*(12|34)\s*<\|marker\|>", output.text)


@pytest.mark.parametrize(
    ("settings", "last_token"),
    [
        ({"logit_bias": {EOS: 50}}, EOS),
        ({"logit_bias": {SECOND_EOS: 50}}, SECOND_EOS),
        ({"logit_bias": {EOS: 50}, "end_id": MARKER}, MARKER),
    ],
)
def test_end_tokens_are_allowed_only_after_a_complete_match(plain_llm, settings, last_token):
    (output,) = generate_guided(plain_llm, {"regex": "123"}, **settings)
    assert output.token_ids == [*b"123", last_token]


def test_with_ignore_eos_only_end_tokens_follow_a_complete_match(models):
    with start_speculative_llm(models, "model") as llm:
        (output,) = generate_guided(llm, {"regex": "123"}, ignore_eos=True, max_tokens=12)
    assert (output.text, len(output.token_ids)) == ("123", 12)


def test_a_failure_during_generation_affects_only_its_request(models, expected):
    banned = SamplingParams(guided_decoding={"regex": "12"}, min_tokens=5)
    # After "1", more alternatives are active than llguidance allows.
    rules = "".join(f'r{index}: "2" "{index}"\n' for index in range(2500))
    alternatives = " | ".join(f"r{index}" for index in range(2500))
    grammar = f"start: /[0-9]/ /[a-z]/ /[A-Z]/ ({alternatives})\n{rules}"
    too_complex = SamplingParams(guided_decoding={"grammar": grammar})
    with start_speculative_llm(models, "mtp", disable_overlap_scheduler=False) as llm:
        results = llm.generate([PROMPT, PROMPT, PROMPTS[1]], [banned, too_complex, PARAMS[1]])
    assert "min_tokens" in str(results[0].error)
    assert "guided_decoding failed" in str(results[1].error)
    assert_equal_outputs(results[2:], expected[1:2])


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"skip_tokenizer_init": True}, {}, "needs a tokenizer"),
        ({}, {"end_id": -1}, "end_id=-1"),
        (
            {
                "spec": NGramDecodingConfig(
                    max_draft_len=1,
                    rejection_sample_method="synthetic",
                    synthetic_acceptance_rates=[0.5],
                )
            },
            {},
            "synthetic",
        ),
    ],
)
def test_unsupported_combinations_are_rejected(models, options, settings, message):
    with start_llm(models[0], **{"skip_tokenizer_init": False} | options) as llm:
        with pytest.raises(RequestError, match=message) as error:
            generate_guided(llm, GuidedDecodingParams(json=Record), **settings)
        assert error.value.param == "guided_decoding"
        assert generate_guided(llm, GuidedDecodingParams(), max_tokens=2)[0].token_ids
