import copy
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtllm_dyndraft import AutoDraftConfig, Eagle3DecodingConfig, KvCacheConfig, SamplingParams
from trtllm_dyndraft.trtllm.translate import translate_args, translate_sampling_params

EAGLE3 = {"decoding_type": "Eagle3", "speculative_model": "head", "max_draft_len": 3}


@dataclass
class UpstreamParams:
    max_tokens: int = 32
    top_k: int | None = None
    bad: str | None = None


def test_our_objects_become_only_the_keys_that_were_set():
    spec = Eagle3DecodingConfig(
        speculative_model_dir="head",
        max_draft_len=3,
        draft_len_schedule="auto",
        auto_config=AutoDraftConfig(min_draft_len=2),
    )
    kv_cache = KvCacheConfig(enable_block_reuse=False)
    args, auto, ignored, _ = translate_args(
        {"speculative_config": spec, "kv_cache_config": kv_cache}
    )
    assert args == {"speculative_config": EAGLE3, "kv_cache_config": {"enable_block_reuse": False}}
    assert auto.min_draft_len == 2 and not ignored


def test_everything_else_passes_through():
    spec = {"decoding_type": "DFlash", "mask_token_id": 7, "max_total_draft_tokens": 9}
    config = {"speculative_config": spec, "quant_config": object(), "a_future_key": [1]}
    args, auto, *_ = translate_args(config)
    assert args == config and auto is None


def test_the_users_dict_is_left_as_it_was():
    config = {"speculative_config": EAGLE3 | {"draft_len_schedule": "AUTO"}}
    before = copy.deepcopy(config)
    assert translate_args(config).auto and config == before


@pytest.mark.parametrize(
    ("config", "expected_spec"),
    [
        ({"rejection_sample_method": "match"}, {}),
        ({"rejection_sample_method": "standard"}, {"use_rejection_sampling": True}),
        ({"decoding_type": "DraftTarget"}, {"decoding_type": "Draft_Target"}),
    ],
)
def test_our_spellings_become_upstreams(config, expected_spec):
    args = translate_args({"speculative_config": EAGLE3 | config}).args
    assert args == {"speculative_config": EAGLE3 | expected_spec}


@given(st.dictionaries(st.integers(1, 20), st.integers(0, 4), min_size=1))
def test_an_ngram_schedule_keeps_its_meaning_whichever_way_upstream_reads_the_keys(schedule):
    def get_by_upper_bound(schedule, size):
        return schedule.get(min((key for key in schedule if key >= size), default=None), 0)

    spec = {
        "decoding_type": "NGram",
        "draft_len_schedule": {str(k): v for k, v in schedule.items()},
    }
    args = translate_args({"speculative_config": spec}).args
    sent = args["speculative_config"]["draft_len_schedule"]
    for size in range(1, 24):
        by_lower_bound = sent[max(key for key in sent if key <= size)]
        assert (
            by_lower_bound == get_by_upper_bound(sent, size) == get_by_upper_bound(schedule, size)
        )


def test_other_drafters_get_their_schedule_as_it_was_written():
    args = {"speculative_config": EAGLE3 | {"draft_len_schedule": {4: 3, 8: 1}}}
    assert translate_args(args).args == args


def test_tuning_that_upstream_lacks_is_listed():
    auto = {"branches": True, "suffix_match": False, "min_draft_len": 0}
    spec = EAGLE3 | {"draft_len_schedule": "auto", "auto_config": auto, "quantize_drafter": True}
    args, _, ignored, _ = translate_args({"speculative_config": spec})
    assert args == {"speculative_config": EAGLE3}
    assert {name.removeprefix("speculative_config.") for name in ignored} == {
        "auto_config.branches=True",
        "quantize_drafter=True",
    }


@pytest.mark.parametrize(
    ("args", "spec", "message"),
    [
        ({"device": "cpu"}, {}, "device='cpu'"),
        ({"float64_noise": True}, {}, "float64_noise"),
        ({}, {"rejection_sample_method": "block"}, "rejection_sample_method='block'"),
        ({}, {"synthetic_acceptance_rates": [0.5]}, "synthetic_acceptance_rates"),
        ({}, {"speculative_model": "builtin:smollm2-135m"}, "builtin:smollm2-135m"),
        ({}, {"auto_config": {"max_graphs": 8}}, "auto_config needs"),
        ({}, {"draft_len_schedule": "auto", "auto_config": {"max_graph": 8}}, "max_graphs"),
        ({}, {"draft_len_schedule": "auto", "max_concurrency": 8}, "both set"),
    ],
)
def test_behaviour_that_upstream_lacks_is_rejected_by_name(args, spec, message):
    with pytest.raises(ValueError, match=message):
        translate_args(args | {"speculative_config": EAGLE3 | spec}).build_settings()


def test_sampling_params_keep_upstreams_own_keys_and_drop_neutral_ones():
    config = SamplingParams(top_k=5, bad="x", logit_bias={}, logprobs_mode="raw", max_draft_len=0)
    expected = UpstreamParams(top_k=5, bad="x"), ["SamplingParams.max_draft_len"]
    assert translate_sampling_params(config, UpstreamParams) == expected


@pytest.mark.parametrize(
    "config", [{"logit_bias": {1: 2.0}}, {"synthetic_acceptance_rates": [0.5]}]
)
def test_sampling_params_that_upstream_lacks_are_rejected_by_name(config):
    with pytest.raises(ValueError, match=f"SamplingParams.{min(config)}"):
        translate_sampling_params(SamplingParams(**config), UpstreamParams)
