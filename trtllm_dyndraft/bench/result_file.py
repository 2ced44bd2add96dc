"""The output file of a benchmark. Only a complete result may replace an existing file."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from trtllm_dyndraft.paths import publish_file, validate_output_path

logger = logging.getLogger(__name__)


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


class ResultFile:
    """Writes successive versions of one result.

    A complete version goes to `path`. A partial version goes to the first unused name of `path`,
    NAME.partial.EXT, NAME.partial-2.EXT and so on, and the next version supersedes it.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        validate_output_path(self.path)
        self.partial_path: Path | None = None
        """The file of the latest version, if that version is partial."""

    @property
    def latest_path(self) -> Path:
        return self.partial_path or self.path

    @contextmanager
    def publish(self, *, is_partial: bool) -> Iterator[Path]:
        """Yield a temporary path for the next version, and publish it when the block exits."""
        path = (self.partial_path or self._find_unused_path()) if is_partial else self.path
        with publish_file(path) as temporary_path:
            yield temporary_path
        if self.partial_path and self.partial_path != path:
            self.partial_path.unlink(missing_ok=True)
        self.partial_path = path if is_partial else None

    def save(self, text: str, partial_reason: str | None, *, is_checkpoint: bool = False) -> Path:
        """Publish `text` as the next version, and return its path. Log a final partial version."""
        with self.publish(is_partial=bool(partial_reason)) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
        if partial_reason and not is_checkpoint:
            unchanged = f"; {self.path} is unchanged" if self.latest_path != self.path else ""
            logger.warning(
                "Saved a partial result to %s%s (%s)", self.latest_path, unchanged, partial_reason
            )
        return self.latest_path

    def _find_unused_path(self) -> Path:
        if not has_content(self.path):
            return self.path
        suffixes = chain([".partial"], (f".partial-{index}" for index in count(2)))
        paths = (self.path.with_stem(self.path.stem + suffix) for suffix in suffixes)
        return next(path for path in paths if not path.exists())
