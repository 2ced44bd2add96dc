"""Schedules have TensorRT-LLM's semantics and validation rules."""

import json

import pytest

from trtllm_dyndraft import MTPDecodingConfig, NGramDecodingConfig
from trtllm_dyndraft.core.policy import Load, ScheduledPolicy


def choose_draft_len(schedule, batch_size):
    return ScheduledPolicy(schedule).choose(Load(batch_size, batch_size)).draft_len


def test_a_key_is_an_inclusive_upper_bound_and_past_the_last_is_off():
    table = json.loads('{"32": 1, "4": 4, "8": 2}')
    schedule = NGramDecodingConfig(max_draft_len=4, draft_len_schedule=table).schedule
    expected = [4] * 4 + [2] * 4 + [1] * 24 + [0] * 2
    assert [choose_draft_len(schedule, size) for size in range(1, 35)] == expected


def test_max_concurrency_is_a_schedule_of_one_entry():
    assert NGramDecodingConfig(max_draft_len=3, max_concurrency=6).schedule == {6: 3}


def test_a_schedule_may_rise_and_may_hold_zero():
    table = {2: 3, 4: 0, 8: 2}
    assert NGramDecodingConfig(max_draft_len=3, draft_len_schedule=table).schedule == table


def test_tensorrt_llm_field_aliases_are_accepted():
    config = MTPDecodingConfig(num_nextn_predict_layers=2, speculative_model_dir="x")
    assert (config.max_draft_len, config.speculative_model) == (2, "x")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_len_schedule": {}}, "is empty"),
        ({"draft_len_schedule": {0: 4}}, r"\[0\].*1 or more"),
        ({"draft_len_schedule": {1: 4, 8: -1}}, r"\[8\] is -1"),
        ({"draft_len_schedule": {1: 4, 8: 5}}, r"\[8\] is 5, above max_draft_len=4"),
        ({"draft_len_schedule": {4: 2}}, r"\[4\] is 2.*must map to max_draft_len=4"),
        ({"draft_len_schedule": {4: 4, "4": 2}}, "twice"),
        ({"draft_len_schedule": {"few": 4}}, "'few'"),
        ({"draft_len_schedule": "automatic"}, '"auto" or a table'),
        ({"draft_len_schedule": {4: 4}, "max_concurrency": 4}, "keep one"),
        ({"draft_len_schedule": "auto", "acceptance_rate_window_size": 9}, "replaces"),
        ({"draft_len_schedule": "auto", "auto_config": {"min_draft_len": 5}}, "min_draft_len=5"),
        ({"auto_config": {"branches": False}}, "needs draft_len_schedule"),
        ({"rejection_sample_method": "synthetic"}, "synthetic_acceptance_rates"),
        ({"draft_len_schedules": {4: 4}}, "did you mean 'draft_len_schedule'"),
    ],
)
def test_an_error_names_the_key_and_the_fix(settings, message):
    with pytest.raises(ValueError, match=message):
        NGramDecodingConfig(max_draft_len=4, **settings)
