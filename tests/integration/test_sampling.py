"""Speculation does not change sampled text. The oracles are transformers and plain decoding."""

import itertools
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy import stats

from tests import tiny_models
from tests.engine_helpers import force_draft_lens, get_output_tokens, sum_draft_counts
from trtllm_dyndraft import (
    LLM,
    AutoDraftConfig,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    KvCacheConfig,
    NGramDecodingConfig,
    SamplingParams,
)
from trtllm_dyndraft.engine.profiler import StepProfiler

PROMPT = [4, 8, 12, 4, 8, 9, 4]
ALLOWED = [4, 8, 12]  # all in the head's vocabulary
CHAINS, TREES = [3, 1, 0, 2, 3], [(3, 9), (2, 2.5), 0, (3, 4), 2]
# Two layers suffice for a wrong attention mask to reach the KV cache.
SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
SAMPLED = [
    {"temperature": 2},
    {"temperature": 3, "top_p": 0.8, "top_k": 30},
    {"temperature": 2, "min_p": 0.05, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"presence_penalty": 3, "prompt_ignore_length": 5},
]


def ban_all_except(allowed):
    return {token: -math.inf for token in range(tiny_models.VOCAB_SIZE) if token not in allowed}


@pytest.fixture(autouse=True)
def stub_step_timer(monkeypatch):
    """Replace step profiling with latencies under which draft tokens cost almost nothing."""
    monkeypatch.setattr(
        StepProfiler, "measure_step_ms", lambda self, shape, _: 1 + shape.num_target_tokens / 1000
    )


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_models.write_target(tmp_path_factory.mktemp("target"), **SHAPE)


@pytest.fixture(scope="module")
def reference(target):
    model = tiny_models.load_reference(target)
    return torch.no_grad()(lambda tokens: model(torch.tensor(tokens)).logits)


@pytest.fixture(scope="module")
def start_engine(target, tmp_path_factory):
    """Return an engine factory. The draft model is the target with noise added to its weights."""
    draft_model = tiny_models.write_target(tmp_path_factory.mktemp("draft"), **SHAPE)
    weights, generator = tiny_models.read_tensors(draft_model), torch.Generator().manual_seed(0)
    for tensor in weights.values():
        tensor *= 1 + 0.14 * torch.randn(tensor.shape, generator=generator)
    save_file(weights, draft_model / "model.safetensors", metadata={"format": "pt"})
    head = tiny_models.write_eagle3_head(
        tmp_path_factory.mktemp("head"), target, aux_layer_ids=(0, 1, 1)
    )
    drafters = {
        "model": (DraftTargetDecodingConfig, {"speculative_model": draft_model}),
        "head": (Eagle3DecodingConfig, {"speculative_model": head}),
        "ngram": (NGramDecodingConfig, {}),
    }

    def start_engine(drafter, method="match", model=target, **args):
        config, options = drafters[drafter]
        spec = config(max_draft_len=3, rejection_sample_method=method, **options)
        defaults = {"max_batch_size": 16, "max_seq_len": 96, "cuda_graph_config": None}
        args = {"dtype": "float32", "skip_tokenizer_init": True, **defaults, **args}
        return LLM(model, engine="embedded", speculative_config=spec, **args)

    return start_engine


def generate_batch(llm, all_params, prompts=None):
    return llm.generate(prompts or [PROMPT] * len(all_params), all_params, use_tqdm=False)


@pytest.mark.parametrize(
    ("drafter", "method", "steps"),
    [
        ("model", "match", CHAINS),
        ("model", "standard", CHAINS),
        ("head", "block", TREES),  # under this method, a budget gives ragged chains
        ("ngram", "standard", CHAINS),
        ("head", "match", TREES),
        ("head", "match", "auto"),
    ],
    ids=str,
)
def test_three_tokens_have_the_target_joint_distribution(
    start_engine, reference, drafter, method, steps
):
    """The first token is never drafted, so the test is on the next three."""
    texts = np.array(list(itertools.product(range(3), repeat=4)))
    logits = reference([PROMPT + [ALLOWED[i] for i in text[:-1]] for text in texts])
    distributions = (logits[:, -4:, ALLOWED].double() / 5).softmax(-1).numpy()
    distribution = (
        np.take_along_axis(distributions, texts[..., None], -1).prod((1, 2)).reshape(3, 27).sum(0)
    )
    params = SamplingParams(
        temperature=5, logit_bias=ban_all_except(ALLOWED), max_tokens=5, n=3000, seed=1
    )
    assert distribution.min() * params.n > 5  # The chi-square approximation needs this.

    kv_cache_config = KvCacheConfig(tokens_per_block=8)
    with start_engine(drafter, method, max_batch_size=512, kv_cache_config=kv_cache_config) as llm:
        if steps == "auto":
            llm.set_draft_policy("auto", AutoDraftConfig(min_draft_len=2))
        else:
            force_draft_lens(llm, steps)
        outputs = llm.generate(PROMPT, params).outputs
        drafted, accepted = sum_draft_counts(llm.get_stats())

    sampled = np.searchsorted(ALLOWED, [output.token_ids[1:4] for output in outputs])
    counts = np.bincount(sampled @ [9, 3, 1], minlength=27)
    assert stats.chisquare(counts, distribution * params.n).pvalue > 1e-3
    assert 200 < accepted < drafted - 200


@pytest.mark.parametrize("drafter", ["model", "head", "ngram"])
def test_seeded_output_is_independent_of_draft_length_and_batch(start_engine, drafter):
    settings = [
        *SAMPLED,
        {"temperature": 5, "logit_bias": ban_all_except(ALLOWED), "frequency_penalty": 1},
    ]
    batch_params = [SamplingParams(seed=i, max_tokens=20 + i, **s) for i, s in enumerate(settings)]
    with start_engine(drafter) as llm:
        llm.set_draft_policy(0)
        expected = [get_output_tokens(generate_batch(llm, [params]))[0] for params in batch_params]
        for steps in ([3], CHAINS, TREES):
            force_draft_lens(llm, steps)
            assert get_output_tokens(generate_batch(llm, batch_params)) == expected
            assert sum_draft_counts(llm.get_stats())[1] > 0
        llm.set_draft_policy("auto", AutoDraftConfig(min_draft_len=1))
        assert get_output_tokens(generate_batch(llm, batch_params[::-1])) == expected[::-1]
        assert get_output_tokens(generate_batch(llm, batch_params[:1])) == expected[:1]


@pytest.mark.parametrize("overlap", [False, True])
def test_seeded_output_is_independent_of_preemption(start_engine, overlap):
    batch_params = [
        SamplingParams(seed=i, max_tokens=40, **s) for i, s in enumerate(SAMPLED[::-1] + SAMPLED)
    ]
    with start_engine("model") as llm:
        expected = get_output_tokens(generate_batch(llm, batch_params))
    small_kv_cache = KvCacheConfig(max_tokens=160, tokens_per_block=8)
    with start_engine(
        "model", kv_cache_config=small_kv_cache, disable_overlap_scheduler=not overlap
    ) as llm:
        assert get_output_tokens(generate_batch(llm, batch_params)) == expected
        assert llm.get_stats()[-1]["numPreemptions"] > 0


def test_samples_differ_by_seed_and_index_and_without_a_seed(start_engine):
    params = [SamplingParams(temperature=3, n=2, max_tokens=12, seed=s) for s in (0, 1, None, None)]
    with start_engine("model", float64_noise=True) as llm:
        texts = [
            tuple(out.token_ids) for result in generate_batch(llm, params) for out in result.outputs
        ]
        (first,) = get_output_tokens(generate_batch(llm, [params[0].model_copy(update={"n": 1})]))
    assert len(set(texts)) == 8
    assert tuple(first) == texts[0]


@pytest.mark.parametrize(
    ("drafter", "method", "steps"), [("head", "match", TREES), ("model", "block", CHAINS)], ids=str
)
def test_logprobs_match_transformers(start_engine, reference, drafter, method, steps):
    shared = {
        "temperature": 4,
        "logit_bias": ban_all_except(ALLOWED),
        "frequency_penalty": 0.5,
        "seed": 0,
    }
    raw = SamplingParams(max_tokens=20, logprobs=3, **shared)
    processed = SamplingParams(max_tokens=20, logprobs=5, logprobs_mode="processed", **shared)
    all_params = [raw, processed, SamplingParams(max_tokens=20, logprobs=0), SamplingParams()]
    with start_engine(drafter, method) as llm:
        force_draft_lens(llm, steps)
        *outputs, plain = (result.outputs[0] for result in generate_batch(llm, all_params))
        assert sum_draft_counts(llm.get_stats())[1] > 5

    assert not plain.logprobs
    for params, output in zip(all_params, outputs, strict=False):
        logits = reference([PROMPT + output.token_ids[:-1]])[0, len(PROMPT) - 1 :]
        if params is processed:
            emitted = torch.eye(tiny_models.VOCAB_SIZE)[output.token_ids]
            prompt_counts = torch.eye(tiny_models.VOCAB_SIZE)[PROMPT].sum(0)
            logits = (logits - 0.5 * (prompt_counts + emitted.cumsum(0) - emitted)) / 4
            logits[:, list(params.logit_bias)] = -math.inf
        distributions = logits.log_softmax(1)
        for token, entry, distribution in zip(
            output.token_ids, output.logprobs, distributions, strict=True
        ):
            order = distribution.argsort(descending=True)[: distribution.isfinite().sum()].tolist()
            assert set(entry) == {token, *order[: params.logprobs]}
            for other, logprob in entry.items():
                assert logprob.logprob == pytest.approx(distribution[other].item(), abs=1e-3)
                assert logprob.rank == order.index(other) + 1


def test_token_bans_apply_at_every_draft_length_of_a_schedule(start_engine):
    """Each request bans different tokens, and `min_tokens` makes its ban depend on position."""
    masked = [
        {"logit_bias": ban_all_except(range(i, i + 9)) | {i: 99}, "end_id": i, "min_tokens": 6 * i}
        for i in (1, 3, 5)
    ]
    batch_params = [SamplingParams(max_tokens=40, **settings) for settings in masked]
    batch_params += [SamplingParams(max_tokens=length) for length in (4, 12, 36)]
    with start_engine("model") as llm:
        llm.set_draft_policy(0)
        expected = get_output_tokens(generate_batch(llm, batch_params))
        llm.set_draft_policy({2: 3, 4: 1})
        llm.get_stats()
        texts = get_output_tokens(generate_batch(llm, batch_params))
        assert {entry["runtimeDraftLen"] for entry in llm.get_stats()} == {0, 1, 3}

    assert texts == expected
    for i, text in zip((1, 3, 5), texts, strict=False):
        assert set(text[: 6 * i]) <= set(range(i + 1, i + 9))
        assert text[6 * i :] in ([], [i])


@pytest.mark.parametrize("method", ["match", "block"])
def test_max_draft_len_limits_only_its_own_request(start_engine, method):
    batch_params = [
        SamplingParams(temperature=2, seed=3, max_tokens=40, max_draft_len=max_draft_len)
        for max_draft_len in (0, 1, 3, None)
    ]
    with start_engine("model", method) as llm:
        policy = force_draft_lens(llm, [3])
        results = generate_batch(llm, batch_params)
        batch_counts = sum_draft_counts(llm.get_stats())
        assert policy.outcomes[2].num_drafted.tolist() == [1, 3, 3]
        solo_results = [generate_batch(llm, [params])[0] for params in batch_params]
        assert sum_draft_counts(llm.get_stats()) == batch_counts

    lengths = [result.avg_decoded_tokens_per_iter for result in results]
    assert lengths == [result.avg_decoded_tokens_per_iter for result in solo_results]
    assert 1 == lengths[0] < lengths[1] <= 2 < lengths[2] == lengths[3]


def test_expected_acceptance_matches_measured_acceptance(start_engine):
    with start_engine("model", "standard", max_batch_size=64, enable_iter_perf_stats=True) as llm:
        llm.generate(PROMPT, SamplingParams(temperature=1.5, seed=0, n=64, max_tokens=40))
        spec = [entry["specDecodingStats"] for entry in llm.get_stats()]

    def sum_by_position(name):
        return np.sum([s[name] for s in spec if len(s.get(name, ())) == 3], axis=0)

    np.testing.assert_allclose(
        sum_by_position("numExpectedByPosition"), sum_by_position("numAcceptedByPosition"), rtol=0.1
    )


def test_nan_logits_fail_only_their_request(start_engine, tmp_path):
    nan_target = tiny_models.write_target(tmp_path, tie_word_embeddings=False)
    weights = tiny_models.read_tensors(nan_target)
    weights["model.embed_tokens.weight"][99] = math.nan
    save_file(weights, nan_target / "model.safetensors", metadata={"format": "pt"})
    params = SamplingParams(temperature=2, seed=0, max_tokens=20, logit_bias={99: -math.inf})
    nan_params = SamplingParams(logit_bias={99: 100})

    with start_engine("model", model=nan_target) as llm:
        (expected,) = get_output_tokens(generate_batch(llm, [params]))
        healthy, *failed = generate_batch(
            llm, [params, params, nan_params], [PROMPT, [*PROMPT, 99, 4], PROMPT]
        )
        # These requests reuse the pages that held NaN.
        assert get_output_tokens(generate_batch(llm, [params] * 3)) == [expected] * 3

    assert get_output_tokens([healthy]) == [expected]
    assert all("NaN" in result.error for result in failed)
