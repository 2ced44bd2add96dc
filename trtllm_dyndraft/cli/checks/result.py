"""The result of one check."""

from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    status: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str
