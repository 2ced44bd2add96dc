"""The kernels of a decode step match their references, on the inputs of a running engine."""

import collections
import dataclasses
import random

import pytest
import torch

from tests.aligned_models import write_aligned_models
from tests.engine_helpers import force_draft_lens, sum_draft_counts
from tests.sampling_cases import copy_to
from trtllm_dyndraft import LLM, MTPDecodingConfig, NGramDecodingConfig, SamplingParams, ops
from trtllm_dyndraft.ops.candidates import TENTATIVE_MATCH_LENGTH
from trtllm_dyndraft.ops.registry import get_triton_op

pytest.importorskip("triton")

STEP_OPS = [
    "gather_requests",
    "verify_tree",
    "find_ngram_match",
    "init_draft_tree",
    "expand_draft_tree",
    "update_calibration",
    "select_draft_tokens",
    "sample_synthetic_tokens",
    "compact_kv",
]


def assert_close_recursive(actual, expected, path):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual.cpu(),
            expected,
            rtol=1e-4,
            atol=1e-5,
            equal_nan=True,
            msg=lambda m: f"{path}: {m}",
        )
    elif isinstance(expected, tuple | list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close_recursive(*pair, f"{path}[{index}]")
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            name = field.name
            assert_close_recursive(getattr(actual, name), getattr(expected, name), f"{path}.{name}")
    else:
        assert actual == expected, path


@pytest.fixture
def op_call_counts(monkeypatch, device):
    """Run every op as kernel and as reference, and compare results and mutated arguments."""
    counts = collections.Counter()

    def make_comparing_op(reference):
        def compare_op(*args):
            if reference.__name__ == "init_draft_tree":
                # Break ties between probabilities, which rounding errors would rank.
                args[0].add_(torch.rand_like(args[0]), alpha=0.01)
                if args[3]:  # Like a grammar's proposals, matches end early or are tentative.
                    args[3][0][0, 2:] = -1
                    args[3][1][args[3][1] == 0] = TENTATIVE_MATCH_LENGTH
            if reference.__name__ == "compact_kv":  # Unused pages are uninitialised.
                args[0].nan_to_num_()
            copies = copy_to(device, args)
            actual, expected = get_triton_op(reference)(*copies), reference(*args)
            assert_close_recursive((actual, copies), (expected, args), reference.__name__)
            counts[reference.__name__] += 1
            return expected

        return compare_op

    for name in STEP_OPS:
        monkeypatch.setattr(ops, name, make_comparing_op(getattr(ops, name).__wrapped__))
    return counts


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return write_aligned_models(tmp_path_factory.mktemp("checkpoints"))


def run_engine(target, spec, steps, **budget_options):
    rng = random.Random(0)
    prompts = [[rng.randrange(128) for _ in range(9)], [3, 5, 7, 9] * 5, [1]]
    params = [
        SamplingParams(max_tokens=max_tokens, max_draft_len=max_draft_len)
        for max_tokens, max_draft_len in ((14, 2), (24, 40), (6, None))
    ]
    options = {"device": "cpu", "skip_tokenizer_init": True, "max_batch_size": 3, "max_seq_len": 64}
    with LLM(target, speculative_config=spec, disable_overlap_scheduler=False, **options) as llm:
        force_draft_lens(llm, steps, **budget_options)
        output_tokens = llm.generate(prompts, params, use_tqdm=False)[1].outputs[0].token_ids
        # This prompt contains its own continuation, so n-gram tokens are accepted.
        llm.generate(prompts[1] + output_tokens[:10], SamplingParams(max_tokens=4))
        return sum_draft_counts(llm.get_stats())


@pytest.mark.parametrize("budget_options", [{}, {"per_request": False}, {"branches": False}])
def test_kernels_match_references_for_trees_with_ngram_matches(
    op_call_counts, checkpoints, budget_options
):
    spec = MTPDecodingConfig(speculative_model=checkpoints[1], max_draft_len=4)
    num_drafted, num_accepted = run_engine(
        checkpoints[0], spec, [(4, 40), (2, 5), 3, (3, 9), 0, (1, 2.5)], **budget_options
    )
    assert 0 < num_accepted < num_drafted
    assert op_call_counts.keys() == set(STEP_OPS) - {"sample_synthetic_tokens"}


def test_kernels_match_references_with_synthetic_acceptance(op_call_counts, checkpoints):
    spec = MTPDecodingConfig(
        speculative_model=checkpoints[1],
        max_draft_len=4,
        rejection_sample_method="synthetic",
        synthetic_acceptance_rates=[0.6, 0.4, 0.2],
    )
    num_drafted, num_accepted = run_engine(checkpoints[0], spec, [(4, 40), 3, (2, 5)])
    assert 0 < num_accepted < num_drafted
    assert op_call_counts["sample_synthetic_tokens"]


@pytest.mark.parametrize("use_oldest", [True, False])
def test_kernels_match_references_for_ngram_drafting(op_call_counts, checkpoints, use_oldest):
    spec = NGramDecodingConfig(max_draft_len=4, max_matching_ngram_size=3, is_use_oldest=use_oldest)
    num_drafted, _ = run_engine(checkpoints[0], spec, [4, (3, 2)])
    assert num_drafted > 0
    assert op_call_counts["find_ngram_match"]
