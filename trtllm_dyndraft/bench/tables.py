"""Prints text and tables to the console."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtllm_dyndraft.bench.report import Report

NON_TERMINAL_WIDTH = 400
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def format_number(value: float | None, digits: int | None = None, unit: str = "") -> str:
    """Format `value`. By default, only a float below 1000 gets a decimal digit."""
    if value is None:
        return "-"
    if digits is None:
        digits = 0 if isinstance(value, int) or abs(value) >= 1000 else 1
    return f"{value:,.{digits}f}{unit}"


def print_text(text: str, style: str = "") -> None:
    Console(soft_wrap=True).print(_escape_text(text, style))


def print_partial_notice(result: Report) -> None:
    if result.partial_reason:
        print_text(f"This result is partial: {result.partial_reason}", "bold yellow")


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], num_text_columns: int = 1
) -> None:
    """Print a Markdown table, or nothing if `rows` is empty. Text columns are left-aligned."""
    table = Table(box=box.MARKDOWN)
    for index, name in enumerate(header):
        is_text = index < num_text_columns
        table.add_column(
            _escape_text(name), justify="left" if is_text else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(_escape_text, row))
    if table.row_count:
        print_text(title, "bold")
        Console(width=None if Console().is_terminal else NON_TERMINAL_WIDTH).print(table)


def _escape_text(text: str, style: str = "") -> Text:
    """Disable rich markup and terminal escapes, which prompts, outputs and errors may contain."""
    return Text(_CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text), style)
