import json
import re

import pytest

from trtllm_dyndraft import MTPDecodingConfig
from trtllm_dyndraft.bench.metrics import BenchmarkMetrics
from trtllm_dyndraft.bench.report import Environment
from trtllm_dyndraft.bench.sweep.best_schedule import find_best_schedule
from trtllm_dyndraft.bench.sweep.convergence import count_settle_steps
from trtllm_dyndraft.bench.sweep.peers import add_peer
from trtllm_dyndraft.bench.sweep.results import Cell, LoadPoint, SweepResults, find_best_fixed_cell
from trtllm_dyndraft.bench.sweep.tables import print_sweep

METRIC = "output_tokens_per_s"
ENVIRONMENT = Environment(
    model="m", engine="embedded", hardware="h", weights="random", drafter="MTP", acceptance="real"
)


def make_load(concurrency=1, workload="chat, random 8+8", **fields):
    return LoadPoint(workload=workload, concurrency=concurrency, **{"num_requests": 1, **fields})


def make_cell(arm, seconds, load_point=None):
    """Return a cell with one run of 100 output tokens for each duration in `seconds`."""
    runs = [BenchmarkMetrics(completed=1, total_output_tokens=100, duration_s=s) for s in seconds]
    if isinstance(arm, int):
        return Cell(
            arm=f"k={arm}" if arm else "off",
            fixed_len=arm,
            load=load_point or make_load(),
            runs=runs,
        )
    return Cell(arm=arm, load=load_point or make_load(), runs=runs)


def read_rows(capsys, arm):
    """Return the other cells of each printed row whose first cell is `arm`."""
    lines = capsys.readouterr().out.splitlines()
    rows = [[text.strip() for text in line.split("|")[1:-1]] for line in lines]
    return [row[1:] for row in rows if row[:1] == [arm]]


def test_a_dropped_arm_is_compared_only_on_the_runs_that_it_has():
    stopped, finished = make_cell(1, [1.25]), make_cell(3, [1, 3, 3])
    assert stopped.get_speedup(finished, METRIC) == pytest.approx(0.8)
    assert (
        find_best_fixed_cell([stopped, finished, make_cell("auto", [0.1] * 3)], METRIC) is finished
    )


def test_the_best_schedule_takes_the_least_time_over_phases_of_one_concurrency():
    easy, hard, wide = make_load(4, "easy"), make_load(4, "hard"), make_load(64, "easy")
    times = {easy: [4, 2, 1], hard: [3, 4, 6], wide: [1, 2, 3]}
    cells = [
        make_cell(k, [seconds], load_point)
        for load_point in times
        for k, seconds in enumerate(times[load_point])
    ]
    results = SweepResults(setup=ENVIRONMENT, cells=cells)
    assert find_best_schedule(results, times).schedule == {4: 1, 64: 0}
    mostly_hard = make_load(4, "hard", num_requests=10, trace="t", phase=1)
    assert find_best_schedule(results, [easy, mostly_hard, wide]).schedule == {64: 0}
    with pytest.raises(ValueError, match="fixed lengths at concurrency 2"):
        find_best_schedule(results, [make_load(2)])


def test_an_increasing_best_schedule_is_clamped_to_a_valid_config():
    times = {make_load(1): [3, 2, 2.1], make_load(4): [3, 2, 1], make_load(16): [1, 2, 3]}
    cells = [
        make_cell(k, [seconds], load_point)
        for load_point in times
        for k, seconds in enumerate(times[load_point])
    ]
    results = SweepResults(setup=ENVIRONMENT, cells=cells)
    assert find_best_schedule(results, times).name == "best 1:1/4:2/16:0"
    config = find_best_schedule(results, times, allow_increase=False).build_config(
        MTPDecodingConfig()
    )
    assert config.schedule == {4: 1, 16: 0}


def test_auto_is_divided_by_each_loads_own_best_fixed_length(capsys):
    times = {make_load(1): {0: 4, 3: 2, "auto": 1}, make_load(8): {0: 1, 3: 2, "auto": 1.25}}
    cells = [
        make_cell(arm, [seconds] * 3, load_point)
        for load_point in times
        for arm, seconds in times[load_point].items()
    ]
    print_sweep(SweepResults(setup=ENVIRONMENT, cells=cells))
    assert read_rows(capsys, "auto")[-3:] == [
        ["1", "k=3 / -", "2.000 [2.000, 2.000]", "-"],
        ["8", "off / -", "0.800 [0.800, 0.800]", "-"],
        ["Geometric mean", "", "1.265 [1.265, 1.265]", "-"],
    ]


def test_equal_arms_on_a_noisy_host_are_inconclusive(capsys):
    cells = [make_cell(0, [2, 2, 2]), make_cell(1, [1.1, 1.9, 1.146]), make_cell("4:1", [1, 1, 1])]
    print_sweep(SweepResults(setup=ENVIRONMENT, cells=cells))
    ratio = read_rows(capsys, "4:1")[-1][2]
    assert re.fullmatch(r"1\.382 \[0\.\d+, [12]\.\d+\] inconclusive", ratio)


def test_arms_of_different_files_are_not_treated_as_interleaved(capsys):
    results = SweepResults(setup=ENVIRONMENT, cells=[make_cell(0, [2, 2, 2])])
    results.merge(SweepResults(setup=ENVIRONMENT, cells=[make_cell("auto", [1, 1, 1])]))
    print_sweep(results)
    assert read_rows(capsys, "auto")[-1][2] == "2.000 [2.000, 2.000]*"


def test_an_arm_that_lacks_a_phase_of_the_trace_gets_no_ratio(capsys):
    first, second = (make_load(trace="t", phase=phase) for phase in range(2))
    cells = [make_cell(0, [1], first), make_cell(0, [9], second), make_cell(1, [1], first)]
    print_sweep(SweepResults(setup=ENVIRONMENT, cells=cells, partial_reason="interrupted"))
    assert read_rows(capsys, "k=1")[-1][2] == "-"


@pytest.mark.parametrize(("against", "ratio"), [("other", "1.250"), ("other off", "2.500")])
def test_peer_rows_are_matched_to_their_loads(tmp_path, capsys, against, ratio):
    shape = {"concurrency": 1, "prompt_tokens": 8, "output_tokens": 8}
    rows = [
        {"kind": "engine"},
        shape | {"k": 0, "tokens_per_s": 20},
        shape | {"k": 2, "rates": [0.75, 0.54], "tokens_per_s": 40},
        shape | {"k": 2, "rates": [0.9, 0.81], "tokens_per_s": 999},
        shape | {"k": 0, "prompt_tokens": 4096, "tokens_per_s": 999},
    ]
    (tmp_path / "other.jsonl").write_text("\n".join(map(json.dumps, rows)))
    results = SweepResults(setup=ENVIRONMENT, cells=[make_cell("auto", [1, 3])])
    add_peer(results, tmp_path / "other.jsonl")
    print_sweep(results, against)
    assert read_rows(capsys, "auto")[-1][2] == f"{ratio} inconclusive (under 3 runs)"


def test_peer_versions_are_separate_arms_and_a_row_requires_k(tmp_path):
    results = SweepResults(
        setup=ENVIRONMENT, cells=[make_cell("auto", [1], make_load(workload="w"))]
    )
    for name in ("other-0.1.csv", "other-0.2.CSV"):
        (tmp_path / name).write_text("workload,concurrency,k,tokens_per_s\nW ,1,3,40")
        add_peer(results, tmp_path / name)
    assert [cell.arm for cell in results.cells[1:]] == ["other-0.1 k=3", "other-0.2 k=3"]
    (path := tmp_path / "other.csv").write_text("workload,concurrency,len,tokens_per_s\nw,1,3,40")
    with pytest.raises(ValueError, match="line 2: k: Field required"):
        add_peer(results, path)


def test_names_are_printed_as_text(capsys):
    name = "[bold]x\x1b[2J"
    print_sweep(
        SweepResults(setup=ENVIRONMENT, cells=[make_cell(0, [1], make_load(workload=name))])
    )
    assert "[bold]x\ufffd[2J" in capsys.readouterr().out


def test_results_of_another_version_or_machine_are_rejected(tmp_path):
    results, path = (
        SweepResults(setup=ENVIRONMENT, cells=[make_cell(0, [1])]),
        tmp_path / "new" / "s.json",
    )
    results.save(path)
    assert SweepResults.load(path) == results
    path.write_text(path.read_text().replace('"format_version":1', '"format_version":2'))
    with pytest.raises(ValueError, match="format version 2"):
        SweepResults.load(path)
    with pytest.raises(ValueError, match="differ in hardware"):
        results.merge(SweepResults(setup=ENVIRONMENT.model_copy(update={"hardware": "other"})))


def make_steps(lengths, batch_size=4, **fields):
    throughputs = {0: 50, 1: 80, 2: 99, 3: 100}
    step = {"batchSize": batch_size, "numDecoding": batch_size, "numPrefillTokens": 0}
    return [
        step | {"runtimeDraftLen": k, "predictedGoodput": throughputs} | fields for k in lengths
    ]


@pytest.mark.parametrize(
    ("phase_steps", "expected"),
    [
        (make_steps([3] * 30), 0),
        (make_steps([0] * 7 + [2, 3] * 15), 7),
        (make_steps([0, 3, 3, 1] + [3] * 30), 4),
        (make_steps([3] * 10) + make_steps([0, 0], isProbe=True) + make_steps([3] * 20), 0),
        (make_steps([3, 1] * 30), None),
        (make_steps([1] * 30) + make_steps([3] * 30, batch_size=2), None),
    ],
)
def test_auto_has_converged_once_it_stays_at_a_near_optimal_length(phase_steps, expected):
    assert count_settle_steps(phase_steps, concurrency=4) == expected
