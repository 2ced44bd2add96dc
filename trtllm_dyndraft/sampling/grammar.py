"""A sequence's position in its grammar, and the token masks of its draft trees."""

from __future__ import annotations

import textwrap
from collections.abc import Generator

import numpy as np
from llguidance import LLMatcher, LLTokenizer

type TreeWalk = Generator[int, np.ndarray]
"""Yields a node while the parser is at that node, and receives the parser's bitmask."""

_MAX_ERROR_LENGTH = 300


def format_grammar_error(error: str) -> str:
    """Shorten an error of llguidance, which can quote its state and the whole grammar."""
    summary = error[: 2 * _MAX_ERROR_LENGTH].partition("<state>")[0]
    return textwrap.shorten(summary, _MAX_ERROR_LENGTH)


class GrammarMatcher:
    """Between steps, `parser` has consumed the sequence's output up to `position`.

    Where the grammar accepts, `end_ids` are allowed. The parser does not consume them.
    """

    def __init__(
        self, parser: LLMatcher, tokenizer: LLTokenizer, end_ids: frozenset[int], position: int
    ) -> None:
        self.parser, self.tokenizer, self.position = parser, tokenizer, position
        self.last_token = tokenizer.eos_token  # a placeholder until the first token
        self._end_ids = end_ids

    @property
    def error(self) -> str:
        """Why the token at `position` was not accepted."""
        if self.parser.is_error():
            return f"guided_decoding failed: {format_grammar_error(self.parser.get_error())}"
        return "guided_decoding allows only tokens that min_tokens or logit_bias ban"

    def accept_tokens(self, position: int, tokens: list[int]) -> None:
        """Advance over the `tokens` emitted at `position`, up to the first that is not allowed.

        A second call with the same arguments has no effect.
        """
        if position != self.position:
            return
        for token in tokens:
            if not self._is_end(token) and not self._try_consume_token(token):
                return
            self.position, self.last_token = self.position + 1, token

    def walk_tree(self, tokens: list[int], parents: list[int]) -> TreeWalk:
        """Visit, depth first, the nodes whose paths are allowed. No other node can be accepted."""
        children: list[list[int]] = [[] for _ in tokens]
        for node, parent in enumerate(parents[1:], 1):
            children[parent].append(node)

        def visit_node(node: int) -> TreeWalk:
            words = (yield node).view(np.uint32)
            self._replace_eos(words)
            for child in children[node]:
                token = tokens[child]
                if not _get_bit(words, token):
                    continue
                if self._is_end(token):
                    yield from visit_node(child)
                elif self.parser.consume_token(token):
                    yield from visit_node(child)
                    self.parser.rollback(1)

        return visit_node(0)

    def _try_consume_token(self, token: int) -> bool:
        parser = self.parser
        return token >= 0 and not parser.is_stopped() and bool(parser.try_consume_tokens([token]))

    def _is_end(self, token: int) -> bool:
        return token in self._end_ids and self.parser.is_accepting()

    def _replace_eos(self, words: np.ndarray) -> None:
        """Allow `end_ids` instead of the tokenizer's single EOS token."""
        eos_token = self.tokenizer.eos_token
        if _get_bit(words, eos_token) and self.parser.is_accepting():
            words[eos_token // 32] ^= 1 << eos_token % 32
            for token in self._end_ids:
                words[token // 32] |= 1 << token % 32


def _get_bit(words: np.ndarray, token: int) -> int:
    return words.item(token // 32) >> token % 32 & 1
