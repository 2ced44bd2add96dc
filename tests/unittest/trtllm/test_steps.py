from types import SimpleNamespace

import pytest

from trtllm_dyndraft.core.policy import Choice
from trtllm_dyndraft.trtllm.steps import StepTracker, build_load


def create_request(request_id, *, is_dummy=False):
    return SimpleNamespace(
        py_request_id=request_id,
        is_dummy=is_dummy,
        context_chunk_size=10,
        get_num_tokens=lambda beam: 10,
        py_num_accepted_draft_tokens=0,
    )


@pytest.fixture
def engine(mocker):
    tracker, clock = StepTracker(), mocker.patch("time.perf_counter", return_value=0.0)

    def start_step(draft_len, *, prefill=(), decode=()):
        batch = SimpleNamespace(context_requests=list(prefill), generation_requests=list(decode))
        tracker.start_step(batch, build_load(batch), Choice(draft_len))

    def finish_step(*requests, after_ms=10):
        clock.return_value += after_ms / 1000
        return tracker.finish_step(requests, {r.py_request_id: 9 for r in requests})

    return SimpleNamespace(start_step=start_step, finish_step=finish_step)


def test_a_rise_counts_a_step_late_and_a_drop_at_once(engine):
    first, drafted = create_request(1), []
    engine.start_step(1, prefill=[first])
    engine.finish_step(first)
    for draft_len in (4, 4, 2, 3):
        engine.start_step(draft_len, decode=[first])
        drafted += engine.finish_step(first).num_drafted.tolist()
    assert drafted == [1, 4, 2, 2]


def test_padding_that_matches_the_target_is_not_accepted(engine):
    first = create_request(1)
    engine.start_step(1, prefill=[first])
    engine.finish_step(first)
    engine.start_step(4, decode=[first])
    first.py_num_accepted_draft_tokens = 2
    outcome = engine.finish_step(first)
    assert outcome.num_accepted.tolist() == [1]


def test_under_overlap_only_steps_clear_of_prefill_are_timed(engine):
    first, second = create_request(1), create_request(2)
    engine.start_step(1, prefill=[first])
    engine.start_step(2, decode=[first])
    outcomes = [engine.finish_step(first)]
    engine.start_step(3, decode=[first])
    outcomes.append(engine.finish_step(first, after_ms=7))
    engine.start_step(4, prefill=[second], decode=[first])
    outcomes += [engine.finish_step(first), engine.finish_step(second, first)]
    assert [outcome.choice.draft_len for outcome in outcomes] == [1, 2, 3, 4]
    assert [outcome.step_ms for outcome in outcomes] == [None, pytest.approx(7), None, None]


def test_a_step_whose_forward_pass_failed_is_dropped(engine):
    lost, later = create_request(1), create_request(2)
    engine.start_step(4, prefill=[lost])
    engine.start_step(2, prefill=[later])
    assert engine.finish_step(later).choice.draft_len == 2


def test_an_idle_ranks_dummy_is_no_load():
    batch = SimpleNamespace(
        context_requests=[], generation_requests=[create_request(0, is_dummy=True)]
    )
    assert build_load(batch).batch_size == 0
