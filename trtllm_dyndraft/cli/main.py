"""The `trtllm-dyndraft` command."""

from __future__ import annotations

import logging
import sys

import pydantic
import typer

from trtllm_dyndraft.cli import bench, serve
from trtllm_dyndraft.cli.distill import distill
from trtllm_dyndraft.cli.doctor import doctor
from trtllm_dyndraft.cli.generate import generate
from trtllm_dyndraft.cli.tune import tune
from trtllm_dyndraft.config.base import format_validation_error

app = typer.Typer(
    help="Speculative decoding that picks its draft length at every iteration.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
    },
)
app.command()(generate)
app.command(context_settings=serve.CONTEXT_SETTINGS)(serve.serve)
app.command()(distill)
app.command()(doctor)
app.add_typer(bench.app, name="bench")
app.command()(tune)


@app.callback()
def _log_to_standard_error() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("trtllm_dyndraft").setLevel(logging.INFO)


def main() -> None:
    try:
        app(prog_name="trtllm-dyndraft")
    except pydantic.ValidationError as error:
        sys.exit(f"error: {format_validation_error(error)}")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
