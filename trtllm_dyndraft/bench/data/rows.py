"""Streams the rows of a JSON, JSONL or CSV file, each with the line on which it starts."""

from __future__ import annotations

import csv
import gzip
import json
import math
import re
import reprlib
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

CHUNK_CHARS = 1 << 20
MAX_CELL_CHARS = 1 << 30
MAX_TITLE_LINES = 10
_BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")
# 8, 8.0, 8.00 or 1.2E+03, but not 8.000, whose point may be a thousands separator.
_COUNT = re.compile(r"\d+(\.0{1,2}|(\.\d+)?[eE]\+?\d+)?")
_NO_SEPARATOR = "\x1f"
_GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)


class Row(dict[str, Any]):
    """One record, keyed by normalized field names. `location` names its file and line."""

    def __init__(self, location: str, fields: Mapping[str, Any]) -> None:
        super().__init__((normalize_field_name(name), value) for name, value in fields.items())
        self.location = location

    def __missing__(self, name: str) -> Any:
        if normalize_field_name(name) in self:
            return self[normalize_field_name(name)]
        raise self.make_error(f"no field {name!r}; this row has {', '.join(self) or 'none'}")

    def make_error(self, message: str) -> ValueError:
        return ValueError(f"{self.location}: {message}")

    def parse_count(self, name: str) -> int:
        """Parse a field as a non-negative integer."""
        value = self[name]
        text = "" if isinstance(value, list | dict) else str(value).strip()
        if not (_COUNT.fullmatch(text) and float(text).is_integer()):
            raise self.make_error(
                f"{name} is {reprlib.repr(value)}: expected an integer, digits only"
            )
        return int(float(text))


def normalize_field_name(name: str) -> str:
    """Convert to lowercase, with an underscore for each run of spaces or hyphens."""
    return "_".join(name.lower().replace("-", " ").split())


def is_empty(value: Any) -> bool:
    """Return True for null, NaN (pandas' null), a blank string and an empty list or object."""
    if isinstance(value, str):
        return not value.strip()
    return math.isnan(value) if isinstance(value, float) else value in (None, [], {})


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file, gzipped or not. A decoding error names the file and the line."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except (UnicodeDecodeError, *_GZIP_ERRORS) as error:
        if not isinstance(error, UnicodeDecodeError):
            cause = f"truncated or corrupt gzip data ({error})"
        elif error.reason == "unexpected end of data":
            cause = "the file is truncated inside a UTF-8 character"
        else:
            cause = "the text is not UTF-8: save it as UTF-8"
        location = (
            f"{path}, line {_find_undecodable_line(path, opener)}" if path.is_file() else path
        )
        raise ValueError(f"{location}: {cause}") from error


def _find_undecodable_line(path: Path, opener: Any) -> int:
    """Read the file again by line: a buffered read's error does not give its position."""
    line_number = 1
    with opener(path, "rb") as file, suppress(UnicodeDecodeError, *_GZIP_ERRORS):
        for line in file:
            line.decode()
            line_number += 1
    return line_number


def read_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Yield a file's rows. In a table, the header is the line that names one of `columns`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    names = set(map(normalize_field_name, columns))
    with open_text(path) as file:
        if suffix in (".csv", ".tsv"):
            yield from _read_table_rows(path, file, names)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            yield from _read_json_rows(path, file, names)
        else:
            raise ValueError(f"{path}: the name must end in .json, .jsonl, .csv or .tsv (or .gz)")


def get_file_label(path: Path | str) -> str:
    """Return a file's name without its format's suffixes: `vllm-0.26` keeps its dot."""
    return re.sub(r"(?i)(\.(jsonl?|ndjson|[ct]sv|txt))?(\.gz)?$", "", Path(path).name)


def _read_json_rows(path: Path, file: TextIO, columns: set[str]) -> Iterator[Row]:
    """Decode one value at a time, so that a large array needs no more memory than JSONL.

    ijson is no faster, has no line numbers, rejects the NaN that Python writes, and needs
    memory quadratic in the nesting depth.
    """
    decoder = json.JSONDecoder()
    text, counted_offset, end, line_number = "", 0, 0, 1
    num_opened = num_closed = 0
    while True:
        start = _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        num_opened += text.count("[", end, start)
        num_closed += text.count("]", end, start)
        line_number += text.count("\n", counted_offset, start)
        counted_offset = start
        location = f"{path}, line {line_number}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A chunk may end inside a string, or a few characters into a literal or an escape.
            is_unterminated = error.msg.startswith("Unterminated")
            may_continue = is_unterminated or len(text) - error.pos < 16
            if may_continue and (chunk := file.read(max(CHUNK_CHARS, len(text) - start))):
                text, counted_offset, end = text[start:] + chunk, 0, 0
                continue
            if start == len(text) and num_opened == num_closed:
                return
            if start == len(text):
                cause = f"the file is truncated or malformed: {num_opened} [ but {num_closed} ]"
            elif is_unterminated or (may_continue and "}" not in text[error.pos :]):
                cause = "the file is truncated inside this row"
            else:
                cause = f"this row is not valid JSON ({error.msg.removesuffix(' at')})"
            raise ValueError(f"{location}: {cause}") from None
        except RecursionError:
            raise ValueError(f"{location}: this row is nested too deeply") from None
        row = Row(location, value if isinstance(value, dict) else {"prompt": value})
        if num_opened > 1 and not isinstance(value, dict):  # Its items would be read as rows.
            raise row.make_error('this row is a bare list: write it as {"prompt": [...]}')
        if isinstance(value, dict) and len(row) < len(value):
            _reject_duplicate_names(list(map(normalize_field_name, value)), columns, location)
        yield row


def _reject_duplicate_names(names: list[str], columns: set[str], location: str) -> None:
    if duplicates := [name for name in sorted(columns) if names.count(name) > 1]:
        raise ValueError(f"{location}: two columns are named {duplicates[0]}")


class _Header(NamedTuple):
    line_number: int
    names: list[str]
    separator: str


def _read_table_rows(path: Path, file: TextIO, columns: set[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_CHARS)
    header, lines = _find_header(path, file, columns)
    names = header.names
    _reject_duplicate_names(names, columns, f"{path}, line {header.line_number}")
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    location = f"{path}, line {header.line_number + 1}"
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise csv.Error(f"{len(cells)} cells under {len(names)} columns")
            if any(map(str.strip, cells)) and list(map(normalize_field_name, cells)) != names:
                yield Row(location, dict(zip(names, cells, strict=False)))
            location = f"{path}, line {header.line_number + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(f"{location}: {error}; check this row's quotes") from None


def _find_header(path: Path, file: TextIO, columns: set[str]) -> tuple[_Header, Iterator[str]]:
    """Return the header and the lines after it. Title lines above it are skipped."""
    candidates = (_parse_header(line, number, columns) for number, line in enumerate(file, 1))
    if not (header := next(filter(None, candidates), None)):
        raise ValueError(f"{path}: no header line names a column {' or '.join(sorted(columns))}")
    first_name, *other_names = filter(None, header.names)
    # A line with a single column name may be a title, such as `Prompt` above `id,prompt`.
    # With other cells, as in `Prompt,v2`, it is suspect only if the next line repeats that name.
    repeated_columns = columns.intersection(header.names) if other_names else columns
    lookahead = list(islice(file, MAX_TITLE_LINES))
    for offset, line in enumerate(lookahead, 1):
        is_next_line = not "".join(lookahead[: offset - 1]).strip(",;|\t \n")
        if other_names and not is_next_line:
            break
        if later := _parse_header(line, header.line_number + offset, repeated_columns):
            if first_name in later.names and is_next_line and not other_names:
                return later, chain(lookahead[offset:], file)
            if later.names != header.names:
                raise ValueError(
                    f"{path}: line {header.line_number} and line {later.line_number} could each "
                    "be the header: delete the title line, or put the prompt in double quotes"
                )
        if line.count('"') % 2:  # The next lines continue a quoted cell.
            break
    return header, chain(lookahead, file)


def _parse_header(line: str, line_number: int, columns: set[str]) -> _Header | None:
    """Return `line` as a header if, with some separator, it names one of `columns`."""
    for separator in (_NO_SEPARATOR, ",", ";", "\t", "|"):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        names = [normalize_field_name(cell) for cell in cells]
        if columns.intersection(names):
            return _Header(line_number, names, separator)
    return None
