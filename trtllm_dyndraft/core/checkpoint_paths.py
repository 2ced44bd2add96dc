"""Resolves a checkpoint's name to a local directory, without importing torch."""

from pathlib import Path

BUILTIN_PREFIX = "builtin:"
BUILTIN_DIRECTORY = Path(__file__).resolve().parents[1] / "models" / "builtin"


def find_local_directory(source: str) -> Path | None:
    """Return the directory of a path or of `builtin:NAME`, or None if `source` is a hub name."""
    if source.startswith(BUILTIN_PREFIX):
        heads = {BUILTIN_PREFIX + path.name: path for path in BUILTIN_DIRECTORY.iterdir()}
        if source not in heads:
            raise ValueError(f"There is no {source}. The built-in heads are {sorted(heads)}.")
        return heads[source]
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ValueError(f"{source} is a file: expected the directory that contains config.json")
    if path.is_absolute() or source.startswith("."):
        raise ValueError(f"There is no directory {source}")
    return None
