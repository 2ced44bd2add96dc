"""The samples of a data set: a prompt, an output length and an arrival time."""

from __future__ import annotations

import itertools
import re
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from trtllm_dyndraft.models.chat_template import encode_chat


@dataclass(frozen=True)
class Chat:
    """A conversation that still needs the model's chat template."""

    messages: list[dict[str, Any]]

    @classmethod
    def from_user_text(cls, text: str) -> Chat:
        return cls([{"role": "user", "content": text}])

    @property
    def text(self) -> str:
        return "\n\n".join(str(message["content"]) for message in self.messages)


type SamplePrompt = Chat | str | list[int]


@dataclass(frozen=True)
class Sample:
    """One request of a data set, or the first of a conversation."""

    prompt: SamplePrompt
    output_len: int
    ignore_eos: bool = False
    arrival_s: float | None = None
    """The recorded arrival time, relative to the data set's first request."""
    response_format: dict[str, Any] | None = None
    """A valid value of OpenAI's `response_format`."""
    chat: Chat | None = None
    """The prompt before tokenization, if there are `later_turns`."""
    later_turns: tuple[str, ...] = ()
    """User messages that each follow the model's reply to the previous one."""

    @property
    def num_turns(self) -> int:
        return 1 + len(self.later_turns)

    def build_next_turn(self, reply: str) -> Sample:
        assert self.chat is not None
        question = {"role": "user", "content": self.later_turns[0]}
        chat = Chat([*self.chat.messages, {"role": "assistant", "content": reply}, question])
        return replace(self, prompt=chat, chat=chat, later_turns=self.later_turns[1:])


def generate_cache_salts(prompts: Iterable[SamplePrompt]) -> list[str]:
    """Return a `cache_salt` for each prompt of a run.

    Different prompts share one, so that common prefixes hit as they would in production. No prompt
    hits an entry of another run, or of an earlier copy of itself.
    """
    run_id, counts = uuid.uuid4().hex, defaultdict[str, Iterator[int]](itertools.count)
    return [f"{run_id}-{next(counts[repr(prompt)])}" for prompt in prompts]


def is_valid_unicode(text: str) -> bool:
    """Return False if `text` has an unpaired surrogate, which tokenizers reject."""
    return not re.search("[\ud800-\udfff]", text)


def encode_samples(samples: Iterable[Sample], tokenizer: Any) -> list[Sample]:
    return [replace(sample, prompt=encode_prompt(sample.prompt, tokenizer)) for sample in samples]


def encode_prompt(prompt: SamplePrompt, tokenizer: Any) -> list[int]:
    """Encode a prompt. A model without a chat template gets a chat's plain text."""
    if isinstance(prompt, list):
        return prompt
    if tokenizer is None:
        raise ValueError(
            "text prompts need a tokenizer: remove skip_tokenizer_init, "
            "or use --dataset-name random"
        )
    if isinstance(prompt, Chat) and getattr(tokenizer, "chat_template", None):
        return encode_chat(tokenizer, prompt.messages)
    return tokenizer.encode(prompt if isinstance(prompt, str) else prompt.text)
