"""Upstream's own logger, which writes to standard error."""

import sys


class _Logger:
    def info(self, *words):
        print("[TRT-LLM] [I]", *words, file=sys.stderr)


logger = _Logger()
