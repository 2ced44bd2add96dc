"""User-supplied paths: validation before the work, and atomic publication after it."""

import filecmp
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
"""May start with `~`, which no shell expands inside a script or a YAML file."""

CHECKPOINT_FILE_PATTERN = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|keras|msgpack|npz|engine|nemo|distcp)"
    r"|((.*_)?config|params|tokenizer|.*\.index)\.json|tokenizer\.model",
    re.IGNORECASE,
)
"""The names of a model's weights, config and tokenizer files."""


def validate_output_path(path: Path) -> Path:
    """Return `path` made absolute. Raise ValueError if `publish_file` could not write it."""
    path = path.absolute()
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a directory, expected a file")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    is_replaceable = directory.is_dir() and os.access(directory, os.W_OK)
    is_read_only = path.exists() and not os.access(path, os.W_OK)
    if is_read_only or not (is_replaceable or is_stream(path)):
        raise ValueError(f"cannot write {path}: the file or its directory is not writable")
    return path


def validate_output_paths(
    outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]
) -> None:
    """Raise ValueError unless each output is writable and differs from every other path."""
    seen_paths = {Path(path).resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if validate_output_path(path).resolve() in seen_paths:
            raise ValueError(f"cannot write {path}: it is also an input or another output")
        seen_paths.add(path.resolve())


@contextmanager
def publish_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and move it over `path` if the block exits without an exception.

    A reader sees the previous contents or the new ones, never a mix. A symbolic link and the
    permission bits are preserved. A stream, such as /dev/stdout, is written directly.
    """
    if is_stream(path):
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(_make_temporary_name() + path.suffix)
    try:
        yield temporary_path
        _prepare_replacement(temporary_path, path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def publish_text(path: Path, text: str) -> None:
    """Replace `path` atomically with `text` in UTF-8."""
    with publish_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def publish_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, and move its files into `path` if the block raises nothing.

    Other files in `path` are preserved. Previous and new versions are never present together:
    the previous ones leave in descending name order, then the new ones arrive in ascending
    order. An exception during the moves restores the previous ones.
    """
    temporary_directory = path / _make_temporary_name()
    source, backup = temporary_directory / "new", temporary_directory / "previous"
    try:
        source.mkdir(parents=True)
        backup.mkdir()
        yield source
        names = [
            file.name
            for file in sorted(source.iterdir())
            if not ((path / file.name).is_file() and filecmp.cmp(file, path / file.name, False))
        ]
        for name in names:
            _prepare_replacement(source / name, validate_output_path(path / name))
        if len(names) == 1:  # one rename is atomic
            (source / names[0]).replace(path / names[0])
        else:
            _replace_files(names, source, path, backup)
        shutil.rmtree(backup)
    finally:
        if not any(backup.glob("*")):  # after a failed rollback, it holds the only copy
            shutil.rmtree(temporary_directory, ignore_errors=True)


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, such as /dev/stdout."""
    return path.exists() and not path.is_file()


def is_temporary_path(path: Path) -> bool:
    """Return whether `path` is named like what a killed process leaves while it publishes."""
    return re.match(r"\.[0-9a-f]{32}\.tmp", path.name) is not None


def _make_temporary_name() -> str:
    return f".{uuid.uuid4().hex}.tmp"


def _prepare_replacement(temporary_path: Path, path: Path) -> None:
    with temporary_path.open("rb") as file:
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, temporary_path)


def _replace_files(names: list[str], source: Path, destination: Path, backup: Path) -> None:
    try:
        _move_files(names[::-1], destination, backup)
        _move_files(names, source, destination)
    except BaseException:
        for name in reversed(names):
            if not (source / name).exists():
                (destination / name).unlink()
        _move_files(names, backup, destination)
        raise


def _move_files(names: list[str], source: Path, destination: Path) -> None:
    for name in names:
        if os.path.lexists(source / name):
            (source / name).replace(destination / name)
