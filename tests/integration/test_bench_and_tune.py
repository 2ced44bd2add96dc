"""The `bench` and `tune` commands, on a tiny model in the embedded engine."""

import json
import signal

import pytest
import yaml
from typer.testing import CliRunner

from tests.tiny_models import write_eagle3_head, write_target
from trtllm_dyndraft import LLM, SamplingParams
from trtllm_dyndraft.bench import offline
from trtllm_dyndraft.bench.acceptance import apply_synthetic_acceptance
from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.runner import SamplingOptions, run_requests
from trtllm_dyndraft.bench.sweep import engines
from trtllm_dyndraft.bench.sweep import sweep as sweep_module
from trtllm_dyndraft.bench.sweep.plan import Plan
from trtllm_dyndraft.bench.sweep.results import SweepResults
from trtllm_dyndraft.bench.sweep.sweep import Sweep
from trtllm_dyndraft.cli.main import app
from trtllm_dyndraft.tune import measure

SHORT = "--input-len 8 --output-len 13"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    write_eagle3_head(directory / "head", write_target(directory / "target"))
    return directory


def make_llm_args(models, decoding_type="Eagle3", drafter="head"):
    speculation = {"decoding_type": decoding_type, "max_draft_len": 3}
    if drafter:
        speculation["speculative_model"] = str(models / drafter)
    return {"skip_tokenizer_init": True, "max_batch_size": 4, "speculative_config": speculation}


@pytest.fixture
def run(models, tmp_path, monkeypatch):
    """Run a command line in an empty directory. MODEL expands to the target and its config."""
    monkeypatch.chdir(tmp_path)

    def run(line, args=None, exit_code=0):
        (tmp_path / "base.yaml").write_text(yaml.safe_dump(args or make_llm_args(models)))
        arguments = line.replace("MODEL", "MODEL --config base.yaml").split()
        arguments = [
            str(models / "target") if argument == "MODEL" else argument for argument in arguments
        ]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.stdout

    return run


def read_json(path):
    return json.loads(path.read_text())


def test_throughput_reports_full_acceptance_when_the_target_drafts_for_itself(
    run, models, tmp_path
):
    line = f"bench throughput MODEL {SHORT} --num_prompts 6 --print-outputs --output-json t.json"
    printed = run(line, make_llm_args(models, "Draft_Target", "target"))
    result = read_json(tmp_path / "t.json")
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (48, 78)
    assert result["output_tokens_per_s"] == pytest.approx(78 / result["duration_s"])
    assert (result["acceptance_length"], result["match_ratio"]) == (4, 1)
    assert result["acceptance_by_position"] == [1, 1, 1]
    assert (result["format_version"], result["setup"]["acceptance"]) == (1, "real")

    with LLM(models / "target", skip_tokenizer_init=True) as llm:
        prompt = json.loads(result["outputs"][0]["prompt"])
        expected = llm.generate(prompt, SamplingParams(max_tokens=13)).outputs[0].token_ids
    assert str(expected) in printed


def test_ngram_drafts_in_only_some_steps_and_an_invalid_prompt_fails_alone(run, models, tmp_path):
    prompts = [list(range(40)), [7] * 600, list(range(60, 100))]
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"prompt": p}) for p in prompts))
    line = "bench throughput MODEL --dataset-path p.jsonl --output-len 30 --output-json t.json"
    assert "max_seq_len" in run(line, make_llm_args(models, "NGram", None))
    result = read_json(tmp_path / "t.json")
    assert (result["completed"], result["failed"]) == (2, 1)
    assert 0 < result["match_ratio"] < 1


def test_latency_times_only_the_repeats_after_the_warm_up(run, tmp_path):
    run(f"bench latency MODEL {SHORT} --batch-size 2 --num-iters 3 --output-json l.json")
    result = read_json(tmp_path / "l.json")
    assert result["total_output_tokens"] == 3 * 2 * 13
    assert result["latency_ms"]["median"] == sorted(result["latencies_ms"])[1]


def test_a_sweep_runs_each_arm_and_is_reprinted_from_its_file(run, tmp_path):
    loads = "--concurrency 1,4 --request-rate 200 --arrival-seconds 0.01 --trace 1:1:easy,4:8:hard"
    arms = "--arms plain,off,2,1:3/4:1,best,auto,auto:chain --acceptance 1/1/1 --repeats 2"
    printed = run(f"bench sweep MODEL {SHORT} {loads} {arms} --no-warmup --output-json s.json")
    results = SweepResults.load(tmp_path / "s.json")
    assert results.setup.acceptance == "synthetic"

    grid = {(c.arm, c.load.label): c.total for c in results.cells if not c.load.trace}
    for total in grid.values():
        assert total.total_output_tokens == 13 * total.completed
    assert grid["off", "4"].acceptance_length is grid["plain", "4"].acceptance_length is None
    assert (grid["k=2", "4"].acceptance_length, grid["k=2", "200/s"].completed) == (3, 4)
    assert [grid["1:3/4:1", size].mean_draft_len for size in "14"] == [3, 1]
    assert grid["auto:chain", "1"].mean_token_budget is None
    # Of 13 tokens, one comes from the prefill, and the last step's three end the request.
    assert (grid["k=2", "4"].decode_tokens, grid["k=2", "4"].decode_steps) == (2 * 4 * 9, 2 * 3)

    (trace,) = results.group_by_trace().values()
    assert sum(arm.startswith("best ") for arm in trace) == 1
    assert [len(phase.settle_steps) for phase in trace["auto"]] == [2, 2]
    assert set(trace["k=2"][1].timeline.draft_len) == {2}

    assert run("bench report s.json") == printed


def test_arms_on_one_engine_use_the_same_seeds_interleave_and_keep_their_policies(models, mocker):
    dataset = Dataset(input_len=8, output_len=24)
    with LLM(models / "target", **apply_synthetic_acceptance(make_llm_args(models), "chat")) as llm:
        sweep = Sweep(llm)
        switch = llm.set_draft_policy = mocker.Mock(wraps=llm.set_draft_policy)
        plan = Plan(arms="3,4:3,auto:chain", concurrency=[2], acceptance="chat", repeats=2)
        sweep.run(plan, dataset)
        fixed, table, _ = sweep.run(plan, dataset).cells
    accepted = [[run.accepted_by_position for run in cell.runs] for cell in (fixed, table)]
    assert accepted[0] == accepted[1]
    assert len(set(map(tuple, accepted[0]))) == 4
    schedules = [call.kwargs["draft_len_schedule"] for call in switch.call_args_list]
    assert schedules[:3] == [3, {4: 3}, "auto"]
    assert schedules[3:6] == schedules[6:9][::-1] == schedules[9:]


def test_tune_measures_acceptance_and_its_yaml_runs(run, models, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps([{"prompt": [n] * 6} for n in range(5)]))
    args = make_llm_args(models, "Draft_Target", "target")
    flags = "--dataset-path p.json --output-len 13 --save-profile profile.json --output tuned.yaml"
    assert "Over off" in run(f"tune MODEL {flags}", args)
    saved = read_json(tmp_path / "profile.json")
    assert (saved["profile"]["acceptance_rates"], saved["input_len"]) == ([1, 1, 1], 6)

    tuned = yaml.safe_load((tmp_path / "tuned.yaml").read_text())
    assert max(tuned["speculative_config"]["draft_len_schedule"]) == 4
    sweep = f"{SHORT} --arms 1-3,schedule --concurrency 2 --repeats 1 --output-json s.json"
    run(f"bench sweep MODEL {sweep}", tuned)
    printed = run("tune MODEL --profile profile.json --compare s.json --output again.yaml", args)
    assert "Against best fixed" in printed
    assert "inconclusive (under 3 runs)" in printed
    other_hardware_config = yaml.safe_load(
        run("tune MODEL --profile profile.json --hardware 2xH100", args)
    )
    assert other_hardware_config["cuda_graph_config"]["batch_sizes"][-1] == 4


@pytest.fixture
def stop_after(monkeypatch):
    """Return a function that makes `module` call `stop` after `result_count` finished requests."""

    def install(module, result_count, stop):
        results = []

        def run_and_count_results(llm, *arguments, on_result=lambda result: None):
            def count_result(result):
                if len(results) == result_count:
                    stop()
                else:
                    results.append(result)
                    on_result(result)

            return run_requests(llm, *arguments, on_result=count_result)

        monkeypatch.setattr(module, "run_requests", run_and_count_results)

    return install


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ("throughput MODEL --max-concurrency 1", offline),
        ("latency MODEL --num-iters-warmup 0", offline),
        ("sweep MODEL --arms 0,1 --concurrency 1 --no-warmup", sweep_module),
    ],
)
def test_an_interrupted_benchmark_saves_what_finished_beside_the_existing_file(
    run, stop_after, tmp_path, caplog, command, module
):
    (tmp_path / "out.json").write_text("complete")
    stop_after(module, 2, send_sigterm)
    printed = run(f"bench {command} {SHORT} --output-json out.json", exit_code=130)
    assert "This result is partial: the benchmark was interrupted" in printed
    assert "out.partial.json" in caplog.text
    assert (tmp_path / "out.json").read_text() == "complete"
    saved = read_json(tmp_path / "out.partial.json")
    totals = [cell["total"] for cell in saved["cells"]] if "cells" in saved else [saved]
    assert sum(total["completed"] for total in totals) == 2
    assert run("bench report out.partial.json") == printed


def test_an_interrupted_tune_replaces_neither_its_profile_nor_its_yaml(run, stop_after, tmp_path):
    for name in ("profile.json", "tuned.yaml"):
        (tmp_path / name).write_text("complete")
    stop_after(measure, 1, send_sigterm)
    flags = f"{SHORT} --acceptance chat --save-profile profile.json --output tuned.yaml"
    assert "This result is partial" in run(f"tune MODEL {flags}", exit_code=130)
    assert read_json(tmp_path / "profile.partial.json")["profile"]["timings"]
    assert (tmp_path / "tuned.partial.yaml").read_text().startswith("# From a partial result")
    run("tune MODEL --profile profile.partial.json --output tuned.yaml", exit_code=1)
    assert {(tmp_path / name).read_text() for name in ("profile.json", "tuned.yaml")} == {
        "complete"
    }


def test_tune_keeps_its_step_times_when_interrupted_before_acceptance_is_known(
    run, stop_after, tmp_path
):
    (tmp_path / "p.json").write_text(json.dumps([{"prompt": [n] * 6} for n in range(5)]))
    stop_after(measure, 1, send_sigterm)
    flags = "--dataset-path p.json --output-len 4 --save-profile profile.json --output tuned.yaml"
    assert "Timed step shapes" in run(f"tune MODEL {flags}", exit_code=130)
    profile = read_json(tmp_path / "profile.json")["profile"]
    assert profile["timings"] and not profile["acceptance_rates"]
    assert not (tmp_path / "tuned.yaml").exists()


def test_a_benchmark_in_which_every_request_fails_replaces_nothing(run, tmp_path):
    (tmp_path / "out.json").write_text("complete")
    flags = "--input-len 600 --num-prompts 2 --output-json out.json"
    assert "no request completed" in run(f"bench throughput MODEL {flags}", exit_code=1)
    with pytest.raises(ValueError, match="a request failed"):
        run(f"bench sweep MODEL --arms 1 {flags}")
    assert (tmp_path / "out.json").read_text() == "complete"
    assert [path.name for path in tmp_path.glob("out.*.json")] == ["out.partial.json"]


def test_a_sweep_in_python_saves_each_run_and_replaces_its_file_at_the_end(models, tmp_path):
    (path := tmp_path / "out.json").write_text("complete")
    plan = Plan(arms="0,1", concurrency=[1], repeats=1, warmup=False)
    with LLM(models / "target", **make_llm_args(models)) as llm, Sweep(llm, path) as sweep:
        sweep.run(plan, Dataset(input_len=4, output_len=4))
        checkpoint = SweepResults.load(tmp_path / "out.partial.json")
        assert path.read_text() == "complete"
    assert "killed" in checkpoint.partial_reason
    assert checkpoint.cells == SweepResults.load(path).cells == sweep.results.cells
    assert SweepResults.load(path).partial_reason is None
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune MODEL --acceptance chat --output base.yaml", "also an input"),
        *(
            (f"bench {kind} MODEL --output-json base.yaml", "also an input")
            for kind in ("throughput", "latency", "sweep")
        ),
        ("bench serve --dataset-path base.yaml --output-json base.yaml", "also an input"),
        ("tune MODEL", "random tokens say nothing about acceptance"),
        ("tune MODEL --target-qps 0", "--target-qps: Input should be greater than 0"),
        ("bench sweep MODEL --arms fastest", "unknown arm 'fastest'"),
        ("bench sweep MODEL --arms auto,best", "needs fixed lengths"),
        ("bench sweep MODEL --arms 2,1:1/4:3 --engine trtllm", "smallest key must map"),
        ("bench throughput MODEL --output-json .", "is a directory"),
        ("bench sweep MODEL --plot-dir base.yaml/plots", "not writable"),
        ("bench latency MODEL --temperature inf", "finite number"),
        *(
            (f"{command} MODEL {flags}", message)
            for command in ("bench throughput", "bench latency", "bench sweep", "tune")
            for flags, message in [
                ("--dataset-path text.jsonl", "text prompts need a tokenizer"),
                ("--acceptance chat --input-len 64", "64 tokens, so max_seq_len=64"),
            ]
        ),
        ("bench throughput MODEL --dataset-name sharegpt", "needs --dataset-path"),
        ("bench throughput MODEL --dataset-path none.jsonl", "none.jsonl does not exist"),
    ],
)
def test_invalid_input_is_rejected_before_any_model_loads(
    run, models, mocker, tmp_path, line, message
):
    (tmp_path / "text.jsonl").write_text('{"prompt": "Hi"}')
    mocker.patch("trtllm_dyndraft.llmapi.llm.LLM", side_effect=AssertionError)
    with pytest.raises(ValueError, match=message):
        run(line, make_llm_args(models) | {"max_seq_len": 64})


@pytest.fixture
def load_llm_mock(mocker):
    """Make a sweep load one engine per arm, as for TensorRT-LLM, but load embedded engines."""
    mocker.patch.object(engines, "choose_engine", return_value="trtllm")

    def load_embedded(model, args, **_):
        return LLM(model, **args | {"engine": "embedded"})

    return mocker.patch.object(engines, "load_llm", side_effect=load_embedded)


def test_an_engine_that_cannot_switch_is_loaded_once_for_each_arm(models, load_llm_mock):
    plan = Plan(arms="off,2,1:3/2:1", concurrency=[2], repeats=1, warmup=False)
    dataset = Dataset(input_len=4, output_len=8)
    results = engines.sweep_model(
        models / "target", make_llm_args(models), plan, dataset, SamplingOptions()
    )
    off, fixed, table = (
        call.args[1]["speculative_config"] for call in load_llm_mock.call_args_list
    )
    assert (off, fixed.max_draft_len, table.schedule) == (None, 2, {1: 3, 2: 1})
    assert [cell.total.mean_draft_len for cell in results.cells] == [0, 2, 1]
    assert results.setup.drafter == "Eagle3"


@pytest.mark.parametrize(
    ("loads", "num_arms"),
    [({"concurrency": [2]}, 2), ({"request_rate": [100], "arrival_seconds": 0.01}, 1)],
)
def test_best_gets_an_engine_only_if_a_load_has_a_concurrency(
    models, load_llm_mock, loads, num_arms
):
    plan = Plan(arms="best,2", repeats=1, warmup=False, **loads)
    dataset = Dataset(input_len=4, output_len=8)
    results = engines.sweep_model(
        models / "target", make_llm_args(models), plan, dataset, SamplingOptions()
    )
    assert [cell.arm for cell in results.cells] == ["k=2", "best 2:2"][:num_arms]


def test_a_load_that_inherits_a_synthetic_acceptance_gets_a_warning(models, caplog):
    plan = Plan(arms="2", trace="1:1,1:1:1/1", repeats=1, warmup=False)
    dataset = Dataset(input_len=4, output_len=7)
    results = engines.sweep_model(
        models / "target", make_llm_args(models), plan, dataset, SamplingOptions()
    )
    assert [cell.total.acceptance_length for cell in results.cells] == [3, 3]
    assert "synthetic too, at the rates of 1/1" in caplog.text


def test_an_arm_longer_than_the_configs_still_gets_a_full_batch(models):
    args = make_llm_args(models) | {"max_num_tokens": 4 * (3 + 1) + 4}
    plan = Plan(arms="7", concurrency=[4], acceptance="0.1", repeats=1, warmup=False)
    dataset = Dataset(input_len=2, output_len=8)
    (cell,) = engines.sweep_model(models / "target", args, plan, dataset, SamplingOptions()).cells
    assert cell.total.decode_steps > 0
