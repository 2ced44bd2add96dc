"""Finds stop strings in streamed text, in time linear in the text."""

from __future__ import annotations


class _PrefixMatcher:
    """Knuth-Morris-Pratt for one stop string. Its table grows only as far as the text matches."""

    __slots__ = ("_failure_table", "matched_len", "stop")

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched_len = 0  # of the longest proper prefix of `stop` that ends the text
        self._failure_table = [0, 0]  # for each prefix length, that of its longest proper border

    def scan_text(self, text: str) -> int | None:
        """Consume `text`. Return the offset in it at which the first occurrence ends, if any."""
        stop, failure_table, length, first_end = (
            self.stop,
            self._failure_table,
            self.matched_len,
            None,
        )
        if not length and stop[0] not in text:
            return None
        for end, char in enumerate(text, 1):
            length = self._extend_match(length, char)
            if length == len(failure_table):
                failure_table.append(self._extend_match(failure_table[-1], char))
            if length == len(stop):
                first_end, length = first_end or end, failure_table[length]
        self.matched_len = length
        return first_end

    def _extend_match(self, length: int, char: str) -> int:
        while length and self.stop[length] != char:
            length = self._failure_table[length]
        return length + (self.stop[length] == char)


class StopStringFilter:
    """Passes text through, except for a suffix that may be the start of a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._matchers = [_PrefixMatcher(stop) for stop in stops]
        self._include_stop = include_stop
        # The buffered text is `_buffer[:_buffer_len]`, a stop string's prefix: it is never copied.
        self._buffer, self._buffer_len = "", 0

    def filter_text(self, text: str, may_stop: bool) -> tuple[str, str | None]:
        """Return the text that can be released, and the stop string that `text` completes."""
        matches, longest = [], self._matchers[0]
        for matcher in self._matchers:
            if end := matcher.scan_text(text):
                matches.append((end, matcher.stop))
            if matcher.matched_len > longest.matched_len:
                longest = matcher
        if matches and may_stop:
            end, stop = min(matches)
            released = self.flush_text() + text[:end]
            return released if self._include_stop else released.removesuffix(stop), stop
        release_len = self._buffer_len + len(text) - longest.matched_len
        buffered_len = min(release_len, self._buffer_len)
        released = self._buffer[:buffered_len] + text[: release_len - buffered_len]
        self._buffer, self._buffer_len = longest.stop, longest.matched_len
        return released, None

    def flush_text(self) -> str:
        """Return the buffered text, at the end of the stream."""
        text, self._buffer_len = self._buffer[: self._buffer_len], 0
        return text
