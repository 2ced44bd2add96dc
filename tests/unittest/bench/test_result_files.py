"""Stored results: format version 1, invalid files, and what may replace an existing file."""

import json
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from trtllm_dyndraft.bench.offline import LatencyReport, ThroughputReport
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.serving import ServingReport
from trtllm_dyndraft.bench.sweep.peers import add_peer
from trtllm_dyndraft.bench.sweep.results import SweepResults
from trtllm_dyndraft.cli.main import app
from trtllm_dyndraft.tune.measurements import Measurements

ROOT = Path(__file__).parents[3]
FIXTURES = ROOT / "tests" / "fixtures" / "format_v1"
SWEEP_TEXT = (FIXTURES / "sweep.json").read_text()
REPORT_TYPES = [ThroughputReport, LatencyReport, ServingReport, SweepResults, Measurements]
TUNE = "tune target --config base.yaml"


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("target", "head"):
        Path(name).mkdir()
    drafter = {"decoding_type": "Eagle3", "speculative_model": "head", "max_draft_len": 2}
    Path("base.yaml").write_text(json.dumps({"speculative_config": drafter}))
    monkeypatch.setattr("trtllm_dyndraft.tune.tuner.read_model_size", lambda *_, **__: None)

    def run(command):
        result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run


def assert_contains(actual, expected):
    """Assert equality, except that a mapping in `actual` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize("report_type", REPORT_TYPES)
def test_a_version_1_file_loads_with_every_value(report_type):
    path = FIXTURES / f"{report_type.model_fields['kind'].default}.json"
    report = report_type.load(path)
    assert report.partial_reason is None
    assert_contains(json.loads(report.to_json()), json.loads(path.read_text()))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("bench report {}/throughput.json", "Failed requests"),
        ("bench report {}/latency.json", "A batch of 2, 3 times"),
        ("bench report {}/serve.json", "177.08"),
        ("bench report {}/sweep.json", "against the best fixed length"),
        (TUNE + " --profile {0}/tune.json --compare {0}/sweep.json", "]*"),
    ],
)
def test_a_version_1_file_is_reported(run_command, command, expected):
    assert expected in run_command(command.format(FIXTURES))


@pytest.mark.parametrize(
    "command",
    ["bench report bad.json", f"{TUNE} --compare bad.json", f"{TUNE} --profile bad.json"],
)
@pytest.mark.parametrize(
    "content",
    [
        "",
        SWEEP_TEXT[:900],
        "[" * 300_000,
        '{"format_version":' + "[" * 2000 + "]" * 2000 + "}",
        '{"format_version": 1, "kind": ["sweep"]}',
        "null",
        SWEEP_TEXT.replace('"completed":2', '"completed":' + "9" * 400),
        SWEEP_TEXT.replace('"duration_s":', '"duration_s":-'),
        SWEEP_TEXT.replace('"draft_len":[', '"draft_len":[1,'),
    ],
    ids=range(9),
)
def test_an_invalid_file_gives_one_line_that_names_it(run_command, command, content):
    Path("bad.json").write_text(content)
    with pytest.raises(ValueError, match=r"\Abad\.json .{10,400}\Z"):
        run_command(command)


@pytest.mark.parametrize(
    "content", ["", '{"concurrency": 2, "k"', '{"k":' * 300_000, '{"other": 1}'], ids=range(4)
)
def test_an_invalid_peer_file_gives_one_line_that_names_it(run_command, content):
    Path("bad.jsonl").write_text(content)
    with pytest.raises(ValueError, match=r"\Abad\.jsonl.{10,400}\Z"):
        run_command(f"bench report {FIXTURES}/sweep.json --peer bad.jsonl")


def test_plots_of_a_partial_result_replace_no_file(run_command):
    results = SweepResults.load(FIXTURES / "sweep.json").mark_partial("interrupted")
    results.save("partial.json")
    Path("speedup.png").write_text("complete")
    printed = run_command("bench report partial.json --plot-dir .")
    assert "This result is partial: interrupted" in printed
    assert "Wrote speedup.partial.png" in printed
    assert Path("speedup.png").read_text() == "complete"
    for name in ("speedup.partial.png", "frontier.png", "trace.png"):
        assert Path(name).read_bytes().startswith(b"\x89PNG")


def test_a_partial_or_empty_result_replaces_no_file(tmp_path):
    results, path = SweepResults.load(FIXTURES / "sweep.json"), tmp_path / "out.json"
    assert results.mark_partial("first").save(path) == path
    assert results.save(path) == path
    assert results.mark_partial("second").save(path).name == "out.partial.json"
    assert SweepResults(setup=results.setup).save(path).name == "out.partial-2.json"
    assert SweepResults.load(path) == results


def test_a_failure_marks_the_result_and_restores_the_signal_handler(tmp_path):
    results, handler = SweepResults.load(FIXTURES / "sweep.json"), signal.getsignal(signal.SIGTERM)
    recorder = ResultRecorder(tmp_path / "out.json", lambda: results, print)
    with pytest.raises(MemoryError), recorder.record():
        recorder.save_checkpoint()
        raise MemoryError
    (path,) = tmp_path.iterdir()
    assert SweepResults.load(path).partial_reason == "the benchmark failed: MemoryError"
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_checkpoint_survives_sigkill(tmp_path):
    script = """
import signal, sys
from trtllm_dyndraft.bench.recorder import ResultRecorder
from trtllm_dyndraft.bench.sweep.results import SweepResults
recorder = ResultRecorder(sys.argv[1], lambda: SweepResults.load(sys.argv[1]))
with recorder.record():
    recorder.save_checkpoint()
    signal.raise_signal(signal.SIGKILL)
"""
    (path := tmp_path / "out.json").write_text(SWEEP_TEXT)
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_text() == SWEEP_TEXT
    assert SweepResults.load(tmp_path / "out.partial.json").cells == SweepResults.load(path).cells


def test_a_failed_peer_benchmark_saves_its_rows_as_partial(tmp_path, mocker):
    def generate_rows():
        yield {"workload": "chat, random 4+8", "concurrency": 2, "k": 1, "tokens_per_s": 9}
        raise RuntimeError("out of memory")

    mocker.patch.dict("os.environ")
    save_rows = runpy.run_path(str(ROOT / "benchmarks" / "vllm_peer.py"))["save_rows"]
    (path := tmp_path / "peer.jsonl").write_text("complete")
    with pytest.raises(RuntimeError):
        save_rows(generate_rows(), path)
    results = SweepResults.load(FIXTURES / "sweep.json")
    add_peer(results, tmp_path / "peer.partial.jsonl")
    assert results.cells[-1].is_peer and "out of memory" in results.partial_reason
    assert path.read_text() == "complete"
