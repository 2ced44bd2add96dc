"""Draft tokens from a request's grammar: those that it forces, and the punctuation between them."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from trtllm_dyndraft.ops.candidates import CERTAIN_MATCH_LENGTH, TENTATIVE_MATCH_LENGTH
from trtllm_dyndraft.sampling.grammar import GrammarMatcher

_PUNCTUATION = b'{}[]":, \t\n'
_TEXT = -1  # stands for every token that is not only punctuation
_NUM_PUNCTUATION_CANDIDATES = 6


class GrammarDrafter:
    """JSON allows whitespace around all punctuation, so a schema forces little but its keys.

    A model formats consistently, so bigram counts predict the rest. All requests share the counts,
    which hold no text.
    """

    def __init__(self) -> None:
        self._successor_counts: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._token_classes: dict[int, int] = {}

    def count_bigrams(self, matcher: GrammarMatcher, tokens: list[int]) -> None:
        """Learn from consecutive output `tokens`."""
        for previous, token in pairwise(self._classify_token(matcher, token) for token in tokens):
            if previous != _TEXT or token != _TEXT:
                self._successor_counts[previous][token] += 1

    def propose_tokens(
        self, matcher: GrammarMatcher, max_len: int, allow_tentative: bool
    ) -> list[int]:
        """Return a row of `GrammarProposals`: a match length, and up to `max_len` allowed tokens.

        A tentative proposal assumes that the last token ends a value, such as a string.
        """
        parser, previous = matcher.parser, self._classify_token(matcher, matcher.last_token)
        match_length = CERTAIN_MATCH_LENGTH
        tokens: list[int] = []
        while len(tokens) < max_len and not parser.is_stopped():
            has_forced_bytes = bool(parser.compute_ff_bytes())
            next_tokens = parser.compute_ff_tokens() if has_forced_bytes else []
            if previous == _TEXT and not has_forced_bytes:
                if tokens or not allow_tentative:
                    break
                match_length = TENTATIVE_MATCH_LENGTH
            next_tokens = next_tokens or self._predict_punctuation(matcher, previous)
            if not next_tokens or not parser.consume_tokens(next_tokens):
                break
            tokens += next_tokens
            previous = self._classify_token(matcher, tokens[-1])
        if not tokens:
            return []
        parser.rollback(len(tokens))
        return [match_length, *tokens[:max_len]]

    def _predict_punctuation(self, matcher: GrammarMatcher, previous: int) -> list[int]:
        """Return the most frequent successor that the grammar allows, unless that is text."""
        for token, _ in self._successor_counts[previous].most_common(_NUM_PUNCTUATION_CANDIDATES):
            if token == _TEXT:
                break
            if matcher.parser.validate_tokens([token]):
                return [token]
        return []

    def _classify_token(self, matcher: GrammarMatcher, token: int) -> int:
        if token not in self._token_classes:
            text = matcher.tokenizer.decode_bytes([token])
            self._token_classes[token] = _TEXT if text.strip(_PUNCTUATION) else token
        return self._token_classes[token]


@dataclass(frozen=True, slots=True)
class GrammarProposals:
    """Inserts one step's proposals into its draft, on the device."""

    rows: Tensor  # [requests, 1 + width] a match length, then tokens; padded with -1

    def merge_match(self, match: tuple[Tensor, Tensor], is_ragged: bool) -> tuple[Tensor, Tensor]:
        """Replace each request's n-gram match with its proposal, a tentative one only if no match.

        If `is_ragged`, -1 ends a proposal. Otherwise the match's tokens fill the rest of the chain.
        """
        match_tokens, match_lengths = match
        lengths, tokens = self.rows[:, 0], self.rows[:, 1 : 1 + match_tokens.shape[1]]
        is_used = (tokens[:, 0] >= 0) & (lengths.abs() > match_lengths)
        is_replaced = is_used[:, None] if is_ragged else is_used[:, None] & (tokens >= 0)
        return (
            tokens.where(is_replaced, match_tokens).contiguous(),
            lengths.where(is_used, match_lengths),
        )

    def override_level(self, depth: int, tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Replace the drafter's [requests, 1] samples, so that it continues after the proposal."""
        proposed = self.rows[:, 1 + depth, None]
        is_proposed = proposed >= 0
        return proposed.where(is_proposed, tokens), probs.masked_fill(is_proposed, 1.0)
