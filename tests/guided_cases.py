"""A tiny model with a tokenizer and multi-byte tokens, and guides with independent validators."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.aligned_models import write_aligned_models
from trtllm_dyndraft import GuidedDecodingParams, SamplingParams

MERGES = [('"', ":"), ('"', ","), ("Ġ", '"'), ("{", '"'), ('"', "}"), ("a", "b"), ("m", "e")]
EOS, SECOND_EOS, MARKER = range(256 + len(MERGES), 259 + len(MERGES))
VOCAB_SIZE = MARKER + 5  # It is larger than the tokenizer's, and no multiple of 32.


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=6)
    category: Literal["mammal", "bird"]
    scores: list[bool] = Field(max_length=3)


PATTERN = r"id-[0-9]{3}(ab|me)[a-z]{8,12} end"
# Each guide, and a function that raises or returns None for an invalid text.
GUIDES = [
    (GuidedDecodingParams(json=Record), Record.model_validate_json),
    (GuidedDecodingParams(regex=PATTERN), re.compile(PATTERN).fullmatch),
    (
        GuidedDecodingParams(grammar='root ::= item ("," item){4}\nitem ::= "left" | [0-9]'),
        re.compile(r"(left|\d)(,(left|\d)){4}").fullmatch,
    ),
]


def write_guided_models(directory):
    """Return a target with a tokenizer and two EOS tokens, and its MTP head."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    target, head = write_aligned_models(
        directory, vocab_size=VOCAB_SIZE, eos_token_id=[EOS, SECOND_EOS]
    )
    vocab = {char: byte for byte, char in bytes_to_unicode().items()}
    vocab |= {"".join(pair): token for token, pair in enumerate(MERGES, 256)}
    backend = Tokenizer(models.BPE(vocab, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|eos|>", "<|eot|>", "<|marker|>"])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eos|>").save_pretrained(target)
    return target, head


def create_mixed_batch():
    """Return prompts, parameters and validators: guided and free, greedy and seeded requests."""
    sampled = {"temperature": 1.2, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2}
    whitespace_bias = dict.fromkeys(b" \t\r\n", -4)  # A random model would repeat whitespace.
    prompts, params, validators = [], [], []
    for index, (guide, validator) in enumerate([*GUIDES, (None, None)] * 2):
        prompts.append([40 + (7 * index + offset) % 60 for offset in range(1 + 5 * index)])
        params.append(
            SamplingParams(
                guided_decoding=guide,
                max_tokens=100 if guide else 5 * index,
                logit_bias=whitespace_bias,
                logprobs=2,
                seed=index,
                **sampled if index > len(GUIDES) else {},
            )
        )
        validators.append(validator)
    return prompts, params, validators
