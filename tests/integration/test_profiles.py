"""The embedded engine validates a profile on loading, and preserves its rates on saving."""

import json
import shutil
from pathlib import Path

import pytest

from tests import tiny_models
from tests.engine_helpers import generate_greedy, start_llm, sum_draft_counts
from trtllm_dyndraft import AutoDraftConfig, DraftTargetDecodingConfig, MTPDecodingConfig
from trtllm_dyndraft.core.auto.profile import Profile
from trtllm_dyndraft.engine.profiler import StepProfiler
from trtllm_dyndraft.tune.measurements import load_measurements

FORMAT_V1_PROFILE = Path(__file__).parents[1] / "fixtures/format_v1/profile.json"
CHAINS = {"per_request": False, "suffix_match": False, "branches": False}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    directory = tiny_models.write_target(tmp_path_factory.mktemp("a") / "tiny")
    return tiny_models.write_mtp_head(directory, directory)


@pytest.fixture(autouse=True)
def skip_timing(monkeypatch):
    monkeypatch.setattr(
        StepProfiler, "measure_step_ms", lambda self, shape, _: 1 + shape.num_target_tokens / 8
    )


def start_auto(target, drafter=None, options=None, **auto_config):
    """Without a `drafter`, the target's MTP head drafts."""
    config_class = DraftTargetDecodingConfig if drafter else MTPDecodingConfig
    spec = config_class(
        speculative_model=drafter,
        max_draft_len=3,
        draft_len_schedule="auto",
        auto_config={"min_draft_len": 1, **auto_config},
    )
    limits = {"max_batch_size": 2, "max_seq_len": 64, "max_num_tokens": 64}
    return start_llm(target, spec, **limits | (options or {}))


def test_a_profile_follows_the_shapes_and_not_the_names(target, tmp_path):
    path = tmp_path / "profile.json"
    with start_auto(target, target, save_profile=path):
        pass
    renamed = shutil.copytree(target, tmp_path / "renamed")
    with start_auto(renamed, renamed, load_profile=path) as llm:
        assert llm.policy.build_profile().identity["model"] == "renamed"

    deeper = tiny_models.write_target(tmp_path / "b/tiny", num_hidden_layers=8)
    for args, difference in [
        ((deeper, target), "model.num_hidden_layers '3', not '8'"),
        ((target, deeper), "drafter.num_hidden_layers '3', not '8'"),
        ((target, target, {"dtype": "bfloat16"}), "model.dtype 'float32', not 'bfloat16'"),
    ]:
        with pytest.raises(ValueError, match=f"profile.json was measured with {difference}"):
            start_auto(*args, load_profile=path)


def test_a_stored_format_v1_profile_opens_whole_and_loads(target, tmp_path, monkeypatch):
    stored = json.loads(FORMAT_V1_PROFILE.read_text())
    assert Profile.load(FORMAT_V1_PROFILE).model_dump(mode="json") == stored
    assert load_measurements(FORMAT_V1_PROFILE, str(target)).profile.goodput(2, 3, 56) > 0
    monkeypatch.setattr(
        "trtllm_dyndraft.engine.engine.get_hardware_label", lambda _: stored["identity"]["device"]
    )

    with start_auto(target, target, load_profile=FORMAT_V1_PROFILE) as llm:
        profile = llm.policy.build_profile()
        generate_greedy(llm, [[1, 2, 3]], 8)
        assert sum_draft_counts(llm.get_stats())[1] > 0

    assert profile.acceptance_rates == stored["acceptance_rates"]
    assert profile.step_ms(1, 0, 56) == pytest.approx(stored["timings"][0]["step_ms"], rel=0.2)
    assert profile.identity["model.num_hidden_layers"] == "3"
    renamed = shutil.copytree(target, tmp_path / "renamed")
    with pytest.raises(ValueError, match="model 'tiny', not 'renamed'"):
        start_auto(renamed, target, load_profile=FORMAT_V1_PROFILE)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_runs_that_measure_no_acceptance_keep_the_stored_rates(target, tmp_path, is_loaded):
    path = tmp_path / "profile.json"
    with start_auto(target, save_profile=path, **CHAINS) as llm:
        generate_greedy(llm, [[1, 2, 3]], 12)
    rates = Profile.load(path).acceptance_rates
    assert len(rates) == 3
    paths = {"save_profile": path, "load_profile": path if is_loaded else None}

    for switches, settings in [
        (CHAINS, None),
        (CHAINS, {"max_draft_len": 0}),
        ({"branches": False}, {"max_draft_len": 0}),
        ({"branches": True}, {}),
    ]:
        with start_auto(target, **paths, **switches) as llm:
            if settings is not None:
                generate_greedy(llm, [[1, 2, 3]], 12, **settings)
        assert Profile.load(path).acceptance_rates == rates

    with pytest.raises((ValueError, OSError), match="missing"):
        options = {"skip_tokenizer_init": False, "tokenizer": tmp_path / "missing"}
        start_auto(target, options=options, **paths)
    assert Profile.load(path).acceptance_rates == rates


@pytest.mark.parametrize("next_policy", [(2,), ("auto",), ("auto", AutoDraftConfig())], ids=str)
def test_switching_the_policy_keeps_the_learned_rates(target, tmp_path, next_policy):
    with start_auto(target, save_profile=tmp_path / "profile.json", **CHAINS) as llm:
        generate_greedy(llm, [[1, 2, 3]], 12)
        rates = llm.policy.build_profile().acceptance_rates
        llm.set_draft_policy(*next_policy)
    assert Profile.load(tmp_path / "profile.json").acceptance_rates == rates != []
