"""Profiles against the simulated devices' true step latencies."""

import json

import numpy as np
import pytest

from tests.unittest.core.auto.simulator import (
    ALL_SOURCES,
    CHAT,
    SimulatedEngine,
    compute_goodput,
    create_cpu,
    create_h100,
)
from trtllm_dyndraft.core.auto.policy import AutoPolicy
from trtllm_dyndraft.core.auto.profile import Profile, measure_profile
from trtllm_dyndraft.core.policy import NUM_PROB_BINS, Choice, FixedPolicy, Load, Outcome
from trtllm_dyndraft.core.shapes import BatchDescriptor, BudgetOptions

IDENTITY = {"model": "llama", "device": "H100"}


@pytest.fixture(scope="module")
def profile():
    return measure_profile(create_h100(), create_h100().build_capabilities(), IDENTITY)


@pytest.fixture
def profile_path(profile, tmp_path):
    profile.save(tmp_path / "profile.json")
    return tmp_path / "profile.json"


@pytest.mark.parametrize("context_len", [100, 4000])
@pytest.mark.parametrize("shape", [(1, 5), (4, 0), (16, 7), (64, 4), (64, 6), (128, 3), (256, 5)])
def test_untimed_shapes_are_predicted(profile, shape, context_len):
    true_ms = create_h100().get_true_ms(BatchDescriptor(*shape), shape[0] * context_len)
    assert profile.step_ms(*shape, context_len) == pytest.approx(true_ms, rel=0.05)


def test_a_block_drafters_profile_stores_its_draft_step_count(tmp_path):
    device = create_h100(draft_step_ms=1.5, max_draft_steps=1)
    measure_profile(device, device.build_capabilities()).save(tmp_path / "profile.json")
    expected = device.get_true_ms(BatchDescriptor(1, 15), 256)
    assert Profile.load(tmp_path / "profile.json").step_ms(1, 15, 256) == pytest.approx(
        expected, rel=0.05
    )


def test_goodput_matches_a_run_at_a_fixed_length(profile):
    steps = SimulatedEngine(create_h100(), FixedPolicy(3)).run(1, 64, CHAT, context_len=400)
    assert profile.goodput(64, 3, 400, CHAT) == pytest.approx(compute_goodput(steps), rel=0.02)


def test_tokens_beyond_the_last_timing_keep_its_slope():
    profile = measure_profile(create_h100(), create_h100().build_capabilities(max_batch_size=128))
    assert profile.step_ms(512, 7, 0) == pytest.approx(
        create_h100().get_true_ms(BatchDescriptor(512, 7), 0), rel=0.15
    )


@pytest.mark.parametrize("budget", [None, ALL_SOURCES])
def test_eager_profiling_stops_after_about_a_second(budget):
    device = create_cpu(budget=budget)
    profile = measure_profile(device, device.build_capabilities())
    assert sum(step_ms for _, step_ms in device.measured) < 1200
    assert profile.step_ms(48, 2, 200) == pytest.approx(
        device.get_true_ms(BatchDescriptor(48, 2), 48 * 200), rel=0.2
    )


def test_a_saved_profile_keeps_what_live_steps_measured(tmp_path):
    device = create_h100()
    policy = AutoPolicy(device.build_capabilities(min_draft_len=1))
    steps = SimulatedEngine(device, policy).run(200, 64, CHAT, context_growth=4)
    policy.build_profile().save(tmp_path / "learned.json")
    learned = Profile.load(tmp_path / "learned.json")
    assert learned.acceptance_rates[:3] == pytest.approx(CHAT[:3], abs=0.05)
    assert learned.goodput(64, 3, 660) == pytest.approx(compute_goodput(steps), rel=0.05)
    (first,) = SimulatedEngine(
        device, AutoPolicy(device.build_capabilities(min_draft_len=1), learned)
    ).run(1, 64, CHAT)
    assert first.choice.draft_len == steps[-1].choice.draft_len


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_profile_round_trips(profile, profile_path, encoding, newline):
    profile_path.write_text(profile_path.read_text(), encoding=encoding, newline=newline)
    assert Profile.load(profile_path, IDENTITY).model_dump() == profile.model_dump()


@pytest.mark.parametrize(
    ("key", "value"), [("model", "qwen"), ("device", "A100"), ("dtype", "fp8")]
)
def test_an_identity_mismatch_names_the_key(profile_path, key, value):
    with pytest.raises(ValueError, match=f"{key} .*, not '{value}'"):
        Profile.load(profile_path, {**IDENTITY, key: value})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version"),
        ({"acceptance_rates": [0.2, 0.9]}, "acceptance_rates"),
        ({"timings": [{"shape": [1, 0, None], "context_len": 1, "step_ms": 0}]}, "step_ms"),
        ({"timings": [{"shape": [0, 1, None], "context_len": 1, "step_ms": 1}]}, "shape"),
        ({"timings": [{"shape": [10**400, 0, None], "context_len": 1, "step_ms": 1}]}, "shape"),
        ({"timings": [{"shape": [1, 0, None], "context_len": 1, "step_ms": 1e300}]}, "step_ms"),
        ({"catch_up": {"token_ms": float("inf")}}, "token_ms"),
        ({"hidden_size": 4096}, "hidden_size"),
    ],
)
def test_an_invalid_field_is_named(profile_path, change, cause):
    profile_path.write_text(json.dumps(json.loads(profile_path.read_text()) | change))
    with pytest.raises(ValueError, match=f"profile.json is not a version 1 profile: .*{cause}"):
        Profile.load(profile_path)


@pytest.mark.parametrize(
    "content",
    [b"", b"{}", b"[1]", b'{"version": 1', "{}".encode("utf-16"), b"[" * 100_000, b" " * 2**25],
    ids=lambda content: repr(content[:14]),
)
def test_another_kind_of_file_is_rejected(profile_path, content):
    profile_path.write_bytes(content)
    with pytest.raises(ValueError, match=r"^.*profile\.json is not a.*: .{,200}$"):
        Profile.load(profile_path)


@pytest.mark.parametrize("budget", [None, BudgetOptions(True, False, 0, 8), ALL_SOURCES])
@pytest.mark.parametrize("num_steps", [0, 20])
def test_loaded_rates_are_unchanged_until_a_draft_token_is_verified(budget, num_steps):
    loaded = Profile(acceptance_rates=[0.9, 0.2])
    policy = AutoPolicy(create_cpu(budget=budget).build_capabilities(), loaded)
    choice, no_counts = Choice(3, budget and 16), np.zeros(0, int)
    acceptance_probs = budget and np.zeros((2, 4, NUM_PROB_BINS))
    for _ in range(num_steps):  # Every request has max_draft_len=0.
        policy.observe(Outcome(Load(4, 4), choice, no_counts, no_counts, None, acceptance_probs))
    assert policy.build_profile().acceptance_rates == [0.9, 0.2]


def test_update_file_keeps_stored_measurements_only_for_a_matching_identity(profile, profile_path):
    Profile(identity=IDENTITY, acceptance_rates=[0.5]).update_file(profile_path)
    assert Profile.load(profile_path).timings == profile.timings
    profile.update_file(profile_path)
    assert Profile.load(profile_path).acceptance_rates == [0.5]
    Profile(identity=IDENTITY, acceptance_rates=[0.25]).update_file(profile_path)
    assert Profile.load(profile_path).acceptance_rates == [0.25]
    other = Profile(identity={**IDENTITY, "model": "qwen"})
    other.update_file(profile_path)
    assert Profile.load(profile_path) == other


def test_a_failed_save_leaves_the_stored_profile_intact(profile_path, mocker):
    content = profile_path.read_bytes()
    mocker.patch("os.fsync", side_effect=OSError("No space left on device"))
    with pytest.raises(OSError, match="No space"):
        Profile().save(profile_path)
    assert profile_path.read_bytes() == content


def test_missing_timings_and_rates_are_reported(profile):
    with pytest.raises(ValueError, match="no step times"):
        Profile().step_ms(1, 1, 1)
    with pytest.raises(ValueError, match="no acceptance rates"):
        profile.goodput(1, 1, 1)
