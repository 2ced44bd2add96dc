"""The `tune` command: measures a model on the user's prompts and writes a stock server's config."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from trtllm_dyndraft.bench.data.datasets import Dataset
from trtllm_dyndraft.bench.result_file import ResultFile
from trtllm_dyndraft.bench.runner import SamplingOptions
from trtllm_dyndraft.cli.bench import Acceptance
from trtllm_dyndraft.cli.option_groups import expand_option_groups
from trtllm_dyndraft.cli.options import (
    ConfigOption,
    EngineOption,
    ModelArg,
    list_checkpoint_files,
    read_llm_args,
)
from trtllm_dyndraft.paths import validate_output_paths
from trtllm_dyndraft.tune.base_config import validate_base_config
from trtllm_dyndraft.tune.constraints import TuningConstraints

logger = logging.getLogger(__name__)


@expand_option_groups
def tune(
    model: ModelArg,
    constraints: TuningConstraints,
    dataset: Dataset,
    sampling: SamplingOptions,
    config: ConfigOption = None,
    engine: EngineOption = "auto",
    output: Annotated[
        Path | None, typer.Option(help="Where to write the YAML. Default: print it.")
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(help="Read a saved profile, instead of measuring.")
    ] = None,
    save_profile: Annotated[Path | None, typer.Option(help="Keep the measurements.")] = None,
    acceptance: Acceptance = None,
    compare: Annotated[
        Path | None, typer.Option(help="A stored sweep to check the predictions against.")
    ] = None,
) -> None:
    """Measure MODEL, or read a profile, and write YAML for stock trtllm-serve or vLLM."""
    from trtllm_dyndraft.bench.sweep.results import SweepResults
    from trtllm_dyndraft.tune import export, tables, tuner
    from trtllm_dyndraft.tune.measure import run_measurements
    from trtllm_dyndraft.tune.measurements import Measurements, load_measurements

    base = validate_base_config(read_llm_args(config, engine), source=str(config))
    inputs = [config, profile, compare, *dataset.input_paths, *list_checkpoint_files(model, base)]
    validate_output_paths([output, save_profile], inputs)
    sweep = SweepResults.load(compare) if compare else None

    def write_result(measurements: Measurements) -> None:
        reason = measurements.partial_reason
        # Standard output is kept for the YAML, unless that goes to a file.
        with redirect_stdout(sys.stdout if output else sys.stderr):
            if reason and not measurements.profile.acceptance_rates:
                measurements.print_summary()
                logger.warning("No YAML is written: the partial result has no acceptance rates")
                return
            context = tuner.build_context(
                model, base, constraints, measurements, is_local=not profile
            )
            result = tuner.apply_rules(context)
            tables.print_tuning(result, measurements)
            if sweep:
                tables.print_comparison(result, sweep, acceptance)
        text = export.format_yaml(result, reason)
        if output is None:
            typer.echo(text, nl=False)
        else:
            ResultFile(output).save(text, reason)

    if profile:
        for flag in (*dataset.model_dump(exclude_defaults=True), *sampling.model_fields_set):
            logger.warning("--%s does not apply with --profile", flag.replace("_", "-"))
        measurements = load_measurements(profile, model, acceptance, base)
        if not measurements.profile.timings:
            raise ValueError(f"{profile} holds no step times: save it after the engine has run")
        measurements.save(save_profile)
    else:
        measurements = run_measurements(
            model, base, constraints, dataset, sampling, acceptance, save_profile, write_result
        )
    write_result(measurements)
    raise typer.Exit(1 if measurements.partial_reason else 0)
