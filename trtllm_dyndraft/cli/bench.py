"""The `bench` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trtllm_dyndraft.bench.acceptance import ACCEPTANCE_HELP, apply_synthetic_acceptance
from trtllm_dyndraft.bench.client_config import ClientConfig
from trtllm_dyndraft.bench.data.datasets import DEFAULT_NUM_PROMPTS, Dataset
from trtllm_dyndraft.bench.preflight import validate_inputs
from trtllm_dyndraft.bench.report import Report, load_report
from trtllm_dyndraft.bench.runner import SamplingOptions, load_llm
from trtllm_dyndraft.bench.sweep.peers import add_peer
from trtllm_dyndraft.bench.sweep.plan import Plan
from trtllm_dyndraft.bench.sweep.results import SweepResults
from trtllm_dyndraft.cli.option_groups import expand_option_groups
from trtllm_dyndraft.cli.options import (
    ConfigOption,
    EngineOption,
    ModelArg,
    get_nested_path,
    list_checkpoint_files,
    read_llm_args,
)
from trtllm_dyndraft.paths import validate_output_paths

app = typer.Typer(help="Benchmark speculative decoding on your prompts.", no_args_is_help=True)

OutputJson = Annotated[Path | None, typer.Option(help="Also write the results here.")]
Acceptance = Annotated[str | None, typer.Option(help=ACCEPTANCE_HELP)]
PlotDir = Annotated[
    Path | None, typer.Option(help="Write the plots to this directory.", file_okay=False)
]
Against = Annotated[
    str | None, typer.Option(help="An arm or a peer to divide by. Default: the best fixed length.")
]


@app.command()
@expand_option_groups
def throughput(
    model: ModelArg,
    dataset: Dataset,
    sampling: SamplingOptions,
    config: ConfigOption = None,
    engine: EngineOption = "auto",
    max_concurrency: Annotated[
        int | None, typer.Option(min=1, help="Maximum requests in flight. Default: all.")
    ] = None,
    acceptance: Acceptance = None,
    print_outputs: Annotated[bool, typer.Option(help="Show each prompt and its output.")] = False,
    output_json: OutputJson = None,
) -> None:
    """Run a data set in process; report throughput and acceptance."""
    from trtllm_dyndraft.bench.offline import measure_throughput

    args = read_llm_args(config, engine)
    _validate_run_paths(model, args, [output_json], [config, *dataset.input_paths])
    validate_inputs(model, args, dataset, sampling, DEFAULT_NUM_PROMPTS, allow_failures=True)
    with load_llm(model, apply_synthetic_acceptance(args, acceptance)) as llm:
        result = measure_throughput(
            llm, dataset, sampling, max_concurrency, acceptance, print_outputs, output_json
        )
    _print_and_exit(result)


@app.command()
@expand_option_groups
def latency(
    model: ModelArg,
    dataset: Dataset,
    sampling: SamplingOptions,
    config: ConfigOption = None,
    engine: EngineOption = "auto",
    batch_size: Annotated[int, typer.Option(min=1, help="Requests in the batch.")] = 1,
    num_iters: Annotated[int, typer.Option(min=1, help="Timed iterations.")] = 10,
    num_iters_warmup: Annotated[int, typer.Option(min=0, help="Untimed iterations.")] = 1,
    acceptance: Acceptance = None,
    output_json: OutputJson = None,
) -> None:
    """Run one batch repeatedly; report percentiles of its latency."""
    from trtllm_dyndraft.bench.offline import measure_latency

    args = read_llm_args(config, engine)
    _validate_run_paths(model, args, [output_json], [config, *dataset.input_paths])
    batch = dataset.model_copy(update={"num_prompts": batch_size})
    validate_inputs(model, args, batch, sampling, batch_size)
    with load_llm(model, apply_synthetic_acceptance(args, acceptance)) as llm:
        result = measure_latency(
            llm, dataset, sampling, batch_size, num_iters, num_iters_warmup, acceptance, output_json
        )
    _print_and_exit(result)


@app.command()
@expand_option_groups
def serve(
    client_config: ClientConfig,
    dataset: Dataset,
    sampling: SamplingOptions,
    tokenizer: Annotated[
        str | None, typer.Option(help="A directory or hub name, for sharegpt and sonnet data.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="TRTLLM_DYNDRAFT_API_KEY", help="The server's key.")
    ] = None,
    output_json: OutputJson = None,
) -> None:
    """Load an OpenAI-compatible server; report throughput, TTFT, TPOT, ITL and goodput."""
    from trtllm_dyndraft.bench.serving import measure_serving

    validate_output_paths([output_json], dataset.input_paths)
    loaded_tokenizer = None
    if tokenizer:
        dataset.validate_rows()
        from trtllm_dyndraft.models.tokenizer import load_tokenizer

        loaded_tokenizer = load_tokenizer(tokenizer)
    result = measure_serving(
        client_config, dataset, sampling, loaded_tokenizer, api_key, output_json
    )
    _print_and_exit(result)


@app.command()
@expand_option_groups
def sweep(
    model: ModelArg,
    plan: Plan,
    dataset: Dataset,
    sampling: SamplingOptions,
    config: ConfigOption = None,
    engine: EngineOption = "auto",
    output_json: OutputJson = None,
    plot_dir: PlotDir = None,
) -> None:
    """Compare off, fixed lengths, schedules and auto, by load and on a trace of load phases."""
    from trtllm_dyndraft.bench.sweep.engines import sweep_model

    args = read_llm_args(config, engine)
    outputs = [output_json, *_list_plot_paths(plot_dir)]
    _validate_run_paths(model, args, outputs, [config, *dataset.input_paths])
    _print_and_plot(sweep_model(model, args, plan, dataset, sampling, output_json), plot_dir)


@app.command()
def report(
    files: Annotated[
        list[Path], typer.Argument(help="Files written by a `bench` command's --output-json.")
    ],
    peer: Annotated[
        list[Path] | None, typer.Option(help="Another engine's measurements, as extra arms.")
    ] = None,
    against: Against = None,
    details: Annotated[bool, typer.Option(help="List each arm at each load.")] = True,
    plot_dir: PlotDir = None,
) -> None:
    """Print stored results, and plot sweeps. A later file's cell replaces an earlier one's."""
    from trtllm_dyndraft.bench.offline import LatencyReport, ThroughputReport
    from trtllm_dyndraft.bench.serving import ServingReport

    validate_output_paths(_list_plot_paths(plot_dir), [*files, *(peer or ())])
    types: list[type[Report]] = [SweepResults, ThroughputReport, LatencyReport, ServingReport]
    reports = [load_report(path, types) for path in files]
    merged = None
    for path, stored in zip(files, reports, strict=True):
        if isinstance(stored, SweepResults):
            merged = merged.merge(stored, source=str(path)) if merged else stored
    if merged:
        for path in peer or ():
            add_peer(merged, path)
        _print_and_plot(merged, plot_dir, against, details)
    elif peer or against or plot_dir:
        raise ValueError("--peer, --against and --plot-dir need a result file of bench sweep")
    for stored in reports:
        if not isinstance(stored, SweepResults):
            stored.print_summary()


def _validate_run_paths(
    model: str, llm_args: dict[str, Any], outputs: list[Path | None], inputs: list[Any]
) -> None:
    """Also count the files that the `LLM` reads and writes."""
    profile = get_nested_path(llm_args, "speculative_config", "auto_config", "save_profile")
    validate_output_paths([*outputs, profile], [*inputs, *list_checkpoint_files(model, llm_args)])


def _print_and_exit(result: Report) -> None:
    result.print_summary()
    raise typer.Exit(1 if result.partial_reason else 0)


def _list_plot_paths(plot_dir: Path | None) -> list[Path]:
    names = ("speedup", "frontier", "trace")
    return [plot_dir / f"{name}.png" for name in names] if plot_dir else []


def _print_and_plot(
    results: SweepResults, plot_dir: Path | None, against: str | None = None, details: bool = True
) -> None:
    from trtllm_dyndraft.bench.sweep.tables import print_sweep

    print_sweep(results, against, details)
    if plot_dir:
        from trtllm_dyndraft.bench.sweep.plots import plot_sweep

        for path in plot_sweep(results, plot_dir):
            typer.echo(f"Wrote {path}", err=True)
