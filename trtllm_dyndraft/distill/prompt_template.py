"""Encodes the user's turn of a dialogue."""

from typing import Any

from trtllm_dyndraft.models.chat_template import encode_chat


class PromptTemplate:
    """The tokens around a user's text. For a base model, `prefix` is a start token at most."""

    def __init__(self, tokenizer: Any, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = sorted({tokenizer.eos_token_id, *eos_token_ids} - {None})
        self.prefix: list[int] = tokenizer.encode("") or self.stop_ids[:1]
        self.suffix: list[int] = []
        if tokenizer.chat_template is not None:
            marker = "USER_TEXT"
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": marker}], tokenize=False, add_generation_prompt=True
            )
            self.prefix, self.suffix = (
                tokenizer.encode(part, add_special_tokens=False) for part in text.split(marker)
            )

    def encode_unfinished_prompt(self, text: str) -> list[int]:
        """Return the ids of `prefix` and `text`, for the target to continue."""
        return self.prefix + self._tokenizer.encode(text, add_special_tokens=False)

    def encode_prompt(self, prompt: str) -> list[int]:
        """Return the ids up to the answer. In a chat, control tokens in `prompt` stay text."""
        if self._tokenizer.chat_template is None:
            return self.encode_unfinished_prompt(prompt)
        return encode_chat(self._tokenizer, [{"role": "user", "content": prompt}])

    def validate_prompts(self, prompts: tuple[str, ...], max_len: int) -> None:
        """Raise ValueError if the longest prompt leaves no token for an answer."""
        lengths = (len(self.encode_prompt(prompt)) for prompt in prompts)
        max_prompt_len = max(lengths, default=len(self.prefix) + 1 + len(self.suffix))
        if max_prompt_len >= max_len:
            raise ValueError(
                f"a prompt has {max_prompt_len} tokens with its template, which leaves none for "
                f"an answer within max_len={max_len}: raise --max-len, or shorten the prompt"
            )
