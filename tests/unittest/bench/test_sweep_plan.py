import pytest

from trtllm_dyndraft import AutoDraftConfig, NGramDecodingConfig
from trtllm_dyndraft.bench.acceptance import get_request_rates
from trtllm_dyndraft.bench.sweep.arms import build_shared_config, parse_arms
from trtllm_dyndraft.bench.sweep.plan import LoadSpec, Plan

CONFIG = NGramDecodingConfig(max_draft_len=2, draft_len_schedule={4: 2, 8: 1})


def parse_arm_names(text, config=CONFIG):
    return [arm.name for arm in parse_arms(text, config)]


def test_arms_are_selected_by_name():
    assert parse_arm_names(None) == ["off", "k=1", "k=2", "4:2/8:1", "auto"]
    assert parse_arm_names("OFF, 0-1,k=5,8:1/2:3,auto:chain") == [
        "off",
        "k=1",
        "k=5",
        "2:3/8:1",
        "auto:chain",
    ]
    assert parse_arm_names(None, None) == parse_arm_names("off", None) == ["plain"]


@pytest.mark.parametrize(
    ("text", "config", "message"),
    [("auto:trees", CONFIG, "unknown arm"), ("0:3", CONFIG, "1 or more"), ("3", None, "a drafter")],
)
def test_an_invalid_arm_is_rejected(text, config, message):
    with pytest.raises(ValueError, match=message):
        parse_arms(text, config)


def test_the_shared_config_covers_the_longest_arm_and_every_auto_feature_in_use():
    config = build_shared_config(parse_arms("0-5,auto:chain,auto:branches", CONFIG), CONFIG)
    assert (config.max_draft_len, config.is_auto) == (5, True)
    assert config.auto_config == AutoDraftConfig(per_request=False, suffix_match=False)
    assert build_shared_config(parse_arms("off,1", CONFIG), CONFIG).draft_len_schedule is None


def test_a_separate_engine_is_configured_from_its_arm():
    off, fixed, scheduled = (
        arm.build_config(CONFIG) for arm in parse_arms("off,4,2:3/8:1", CONFIG)
    )
    assert off is None
    assert (fixed.max_draft_len, fixed.schedule) == (4, None)
    assert (scheduled.max_draft_len, scheduled.schedule) == (3, {2: 3, 8: 1})


def test_low_concurrency_repeats_until_enough_requests_have_run():
    plan = Plan(concurrency="1,3,64", repeats=2, min_requests=8)
    assert [plan.count_rounds(scenario) for scenario in plan.scenarios] == [8, 3, 2]


def test_a_trace_is_one_scenario_and_a_rate_has_no_concurrency():
    plan = Plan(request_rate="2.5", arrival_seconds=4, trace="1:2:easy,8:16:0.5/0.2")
    assert plan.scenarios == [
        [LoadSpec(None, 10, request_rate=2.5)],
        [
            LoadSpec("easy", 2, concurrency=1, phase=0),
            LoadSpec("0.5/0.2", 16, concurrency=8, phase=1),
        ],
    ]


@pytest.mark.parametrize(
    "flags",
    [{"concurrency": "4,0"}, {"trace": "8:4"}, {"trace": "1:1:soft"}, {"acceptance": "0.2/0.5"}],
)
def test_an_invalid_plan_is_rejected(flags):
    with pytest.raises(ValueError, match=next(iter(flags)) + "|acceptance"):
        Plan(**flags)


def test_mixed_acceptance_alternates_easy_and_hard():
    assert [get_request_rates("mixed", index)[0] for index in range(4)] == [0.9, 0.35, 0.9, 0.35]
