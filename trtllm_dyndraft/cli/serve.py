"""The `serve` command: an OpenAI-compatible server that takes trtllm-serve's flags and YAML."""

import argparse
import functools
import os
import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from trtllm_dyndraft.cli.options import ConfigOption, EngineOption, ModelArg, read_llm_args
from trtllm_dyndraft.serve.settings import ServerSettings, configure_logging, validate_api_key

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
"""Flags that are not declared below belong to the engine."""

_LOG_LEVELS = {
    "internal_error": "critical",
    "error": "error",
    "warning": "warning",
    "info": "info",
    "verbose": "debug",
    "debug": "debug",
    "trace": "debug",
}
_UPSTREAM_FLAGS = (
    "host",
    "port",
    "served_model_name",
    "chat_template",
    "tool_parser",
    "reasoning_parser",
    "log_level",
)
_OWN_FLAGS = (
    "api_key",
    "max_body_bytes",
    "max_buffered_bytes",
    "max_choices",
    "max_queue_len",
    "read_timeout_s",
    "write_timeout_s",
    "drain_timeout_s",
)
_API_KEY_VARIABLE = "TRTLLM_DYNDRAFT_API_KEY"


def _create_option(help_text: str, setting: str, **checks: Any) -> Any:
    """Return an option that defaults to None, so that trtllm-serve gets only explicit flags."""
    return typer.Option(
        help=help_text, show_default=str(getattr(ServerSettings, setting)), **checks
    )


def serve(
    context: typer.Context,
    model: ModelArg,
    config: ConfigOption = None,
    engine: EngineOption = "auto",
    host: Annotated[str | None, _create_option("The address to listen on.", "host")] = None,
    port: Annotated[
        int | None, _create_option("0 picks a free port.", "port", min=0, max=65535)
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in the API.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="A Jinja file or text that replaces the tokenizer's.")
    ] = None,
    tool_parser: Annotated[
        str | None, _create_option("The format of the model's tool calls.", "tool_parser")
    ] = None,
    reasoning_parser: Annotated[
        str | None, typer.Option(help="Separate the model's reasoning from its answer.")
    ] = None,
    log_level: Annotated[str | None, _create_option(", ".join(_LOG_LEVELS), "log_level")] = None,
    api_key: Annotated[
        str | None,
        typer.Option(help="The key that clients must send.", show_default=f"${_API_KEY_VARIABLE}"),
    ] = None,
    max_body_bytes: Annotated[
        int | None, _create_option("Larger bodies get a 413.", "max_body_bytes", min=1)
    ] = None,
    max_buffered_bytes: Annotated[
        int | None,
        _create_option("Buffered bytes across connections.", "max_buffered_bytes", min=1),
    ] = None,
    max_choices: Annotated[
        int | None, _create_option("Maximum prompts times n per request.", "max_choices", min=1)
    ] = None,
    max_queue_len: Annotated[
        int | None,
        _create_option("Choices beyond max_batch_size; then 429.", "max_queue_len", min=0),
    ] = None,
    read_timeout_s: Annotated[
        float | None, _create_option("Timeout for a client that stops sending.", "read_timeout_s")
    ] = None,
    write_timeout_s: Annotated[
        float | None, _create_option("Timeout for a client that stops reading.", "write_timeout_s")
    ] = None,
    drain_timeout_s: Annotated[
        float | None,
        _create_option("How long requests continue after SIGTERM.", "drain_timeout_s", min=0),
    ] = None,
) -> None:
    """Serve MODEL over OpenAI's API.

    trtllm-serve's other flags follow MODEL, as in --max_batch_size 64 or --set PATH=VALUE.
    """
    from trtllm_dyndraft.llmapi.llm import choose_engine

    if model.startswith("-"):
        raise ValueError(f"put MODEL before {model}")
    values = {key: context.params[key] for key in (*_UPSTREAM_FLAGS, *_OWN_FLAGS)}
    validate_api_key(api_key, "--api_key")
    if api_key is None:  # Not typer's `envvar`, which treats an empty variable as unset.
        values["api_key"] = os.environ.get(_API_KEY_VARIABLE)
        validate_api_key(values["api_key"], f"${_API_KEY_VARIABLE}: --api_key")
    options = {key: value for key, value in values.items() if value is not None}
    llm_args = read_llm_args(config, engine)
    if choose_engine(llm_args.pop("engine", "auto"), llm_args) == "embedded":
        _serve_embedded(model, llm_args, options, context.args)
        return

    from trtllm_dyndraft.serve.flags import apply_flags
    from trtllm_dyndraft.trtllm.serve import run_trtllm_serve

    if unsupported := [key for key in _OWN_FLAGS if key in options]:
        suffix = f" and ${_API_KEY_VARIABLE}" if unsupported[0] == "api_key" else ""
        raise ValueError(
            f"trtllm-serve has no --{unsupported[0]}: remove it{suffix}, or use --engine embedded"
        )
    if port == 0:  # trtllm-serve rejects port 0.
        with socket.create_server((host or "localhost", 0)) as listener:
            options["port"] = listener.getsockname()[1]
        typer.echo(f"--port 0 selects port {options['port']}", err=True)
    # Older versions of trtllm-serve have no --set.
    parser = argparse.ArgumentParser("trtllm-dyndraft serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--set", action="append", default=[])
    overrides, other_flags = parser.parse_known_args(context.args)
    llm_args = apply_flags(llm_args, [f"--set={override}" for override in overrides.set])
    flags = [argument for key, value in options.items() for argument in (f"--{key}", str(value))]
    run_trtllm_serve(model, llm_args, [*flags, *other_flags])


def _serve_embedded(
    model: str, llm_args: dict[str, Any], options: dict[str, Any], flags: list[str]
) -> None:
    from trtllm_dyndraft.config.engine import EngineConfig
    from trtllm_dyndraft.llmapi.llm import LLM
    from trtllm_dyndraft.serve.flags import apply_flags
    from trtllm_dyndraft.serve.server import run_server

    if reasoning_parser := llm_args.pop("reasoning_parser", None):  # trtllm-serve's YAML has it.
        options.setdefault("reasoning_parser", reasoning_parser)
    settings = _build_settings(model, options)
    configure_logging(settings.log_level)
    llm_args = apply_flags(llm_args, flags, [*_UPSTREAM_FLAGS, *_OWN_FLAGS, "config", "engine"])
    llm_args["model"] = model
    list(EngineConfig(**llm_args).get_ignored_keys())  # Fail before importing torch.
    run_server(functools.partial(LLM, engine="embedded", **llm_args), settings)


def _build_settings(model: str, options: dict[str, Any]) -> ServerSettings:
    name = Path(model).resolve().name if Path(model).is_dir() else model
    settings = {"served_model_name": name, **options}
    if (level := options.get("log_level")) is not None:
        if level.lower() not in _LOG_LEVELS:
            raise ValueError(f"--log_level must be one of {', '.join(_LOG_LEVELS)}, not {level!r}")
        settings["log_level"] = _LOG_LEVELS[level.lower()]
    if (template := options.get("chat_template")) is not None and "{" not in template:
        settings["chat_template"] = Path(template).expanduser().read_text(encoding="utf-8-sig")
    return ServerSettings(**settings)
