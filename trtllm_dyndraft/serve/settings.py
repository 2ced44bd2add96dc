"""The settings of the HTTP front end."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from trtllm_dyndraft.serve.output_formats import REASONING_PARSERS, TOOL_FORMATS


@dataclass(frozen=True)
class ServerSettings:
    """The server's address, authentication and limits."""

    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    """Jinja source that replaces the tokenizer's template."""
    tool_parser: str = "auto"
    reasoning_parser: str | None = None
    log_level: str = "info"
    max_body_bytes: int = 4 * 2**20
    max_buffered_bytes: int = 128 * 2**20
    """The limit, across connections, on request bodies, and separately on unread responses."""
    read_timeout_s: float = 30.0
    """The timeout for a request's headers, and between two parts of its body."""
    write_timeout_s: float = 30.0
    """The timeout for a client that reads none of its response."""
    max_choices: int = 128
    """The maximum choices per request: its prompts times `n`."""
    max_queue_len: int = 1024
    """The maximum choices in progress beyond the engine's `max_batch_size`."""
    drain_timeout_s: float = 30.0
    """How long requests may continue after SIGTERM."""

    def __post_init__(self) -> None:
        validate_api_key(self.api_key, "api_key")
        for name, choices in (
            ("tool_parser", ["auto", *TOOL_FORMATS]),
            ("reasoning_parser", [*REASONING_PARSERS]),
        ):
            if (value := getattr(self, name)) is not None and value not in choices:
                raise ValueError(
                    f"--{name} must be one of {', '.join(choices)} on the embedded engine, "
                    f"not {value!r}"
                )
        for name in ("read_timeout_s", "write_timeout_s"):
            if not (timeout_s := getattr(self, name)) > 0:
                raise ValueError(f"--{name} must be greater than 0, not {timeout_s}")


def validate_api_key(api_key: str | None, source: str) -> None:
    """A blank key usually comes from an unset variable, and must not disable authentication."""
    if api_key is not None and not api_key.strip():
        raise ValueError(f"{source} is empty: give a key, or remove it to disable authentication")


def configure_logging(log_level: str) -> None:
    """Log to stderr. Other libraries stay at warnings: at lower levels they may quote requests."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    for name in ("trtllm_dyndraft", "uvicorn"):
        logging.getLogger(name).setLevel(log_level.upper())
