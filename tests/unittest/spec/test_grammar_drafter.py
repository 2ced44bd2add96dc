"""Proposals hold the forced tokens and the learned punctuation, and leave the parser unchanged."""

import pytest

from tests.byte_model import EOS, VOCAB_SIZE, create_byte_tokenizer
from trtllm_dyndraft import GuidedDecodingParams
from trtllm_dyndraft.ops.candidates import CERTAIN_MATCH_LENGTH, TENTATIVE_MATCH_LENGTH
from trtllm_dyndraft.sampling.grammar_compiler import GrammarCompiler
from trtllm_dyndraft.spec.grammar_drafter import GrammarDrafter


@pytest.mark.parametrize(
    ("output", "max_len", "allow_tentative", "expected"),
    [
        (b"", 9, False, [CERTAIN_MATCH_LENGTH, *b"x="]),
        (b"", 1, False, [CERTAIN_MATCH_LENGTH, *b"x"]),
        (b"x=1", 9, False, []),
        (b"x=1", 9, True, [TENTATIVE_MATCH_LENGTH, *b", yz="]),
        (b"x=1,", 9, True, [CERTAIN_MATCH_LENGTH, *b" yz="]),
        (b"x=1,y", 9, True, [CERTAIN_MATCH_LENGTH, *b"z="]),
        (b"x=1,yz=2", 9, True, []),
    ],
)
def test_proposals_follow_the_grammar(output, max_len, allow_tentative, expected):
    compiler = GrammarCompiler(create_byte_tokenizer(), VOCAB_SIZE, frozenset({EOS}))
    guide = GuidedDecodingParams(regex="x=[0-9]+, ?yz=[0-9]")
    matcher, drafter = compiler.create_matcher(guide, frozenset({EOS}), 0), GrammarDrafter()
    drafter.count_bigrams(matcher, list(b"a=12, b=3"))
    matcher.accept_tokens(0, list(output))
    bitmask = matcher.parser.compute_bitmask()
    assert drafter.propose_tokens(matcher, max_len, allow_tentative) == expected
    assert matcher.parser.compute_bitmask() == bitmask
