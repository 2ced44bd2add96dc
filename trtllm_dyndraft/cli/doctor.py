"""`trtllm-dyndraft doctor`: what is installed, and whether a model works on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import typer

from trtllm_dyndraft.cli.checks.installation import check_installation
from trtllm_dyndraft.cli.checks.model import check_model
from trtllm_dyndraft.cli.checks.result import CheckResult
from trtllm_dyndraft.cli.options import ConfigOption, EngineOption, read_llm_args


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Also run a short check on this model.")
    ] = None,
    config: ConfigOption = None,
    engine: EngineOption = "auto",
) -> None:
    """Report the engines, their versions and each hook. Exits with 1 if a check fails."""
    from trtllm_dyndraft.llmapi.llm import choose_engine

    args = read_llm_args(config, engine)
    if model is None and config:
        raise ValueError("--config needs a MODEL to check")
    if model and not isinstance(args.get("speculative_config"), dict):
        raise ValueError("checking a model needs --config FILE with a speculative_config")
    args["engine"] = choose_engine(args.get("engine", "auto"), args)
    has_passed = _print_results(check_installation(args["engine"]))
    if not has_passed or (model and not _print_results(check_model(model, args))):
        raise typer.Exit(1)


def _print_results(results: Iterator[CheckResult]) -> bool:
    statuses = set()
    for status, subject, detail in results:
        typer.echo(f"{status:4}  {subject}: {detail}")
        statuses.add(status)
    return "FAIL" not in statuses
