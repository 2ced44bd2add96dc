"""Tokenises prompts and chats in thread pools, so that the event loop is not blocked."""

from __future__ import annotations

import asyncio
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trtllm_dyndraft.config.sampling import RequestError
from trtllm_dyndraft.models.chat_template import ChatEncoder
from trtllm_dyndraft.serve.errors import ApiError
from trtllm_dyndraft.serve.protocol import ChatRequest, CompletionRequest, Prompt
from trtllm_dyndraft.serve.tool_prompts import ToolPrompter

LONG_BODY_BYTES = 64_000


class PromptEncoder:
    """Long prompts have a separate pool, so that they cannot delay short ones."""

    def __init__(
        self, tokenizer: Any, max_seq_len: int, chat_template: str | None, tool_parser: str = "auto"
    ) -> None:
        self._tokenizer = tokenizer
        self._max_seq_len = max_seq_len
        self._chat_template = chat_template
        self._short_prompt_pool = ThreadPoolExecutor(4, "tokenize")
        self._long_prompt_pool = ThreadPoolExecutor(1, "tokenize-long")
        self._get_chat_encoder = functools.cache(self._create_chat_encoder)
        self.tool_prompter: ToolPrompter | None = None
        if tokenizer is not None:
            self.tool_prompter = ToolPrompter.from_template(tokenizer, chat_template, tool_parser)
            self._max_chars = max_seq_len * max(map(len, tokenizer.get_vocab()))
            parameters = inspect.signature(tokenizer.apply_chat_template).parameters
            self._template_options = {*parameters, "messages", "self"}

    async def encode_request(
        self, request: CompletionRequest | ChatRequest, add_special_tokens: bool, body_bytes: int
    ) -> list[list[int]]:
        """Return the token ids of each of the request's prompts."""
        if isinstance(request, CompletionRequest):
            if all(isinstance(prompt, list) for prompt in request.prompt):
                return self._encode_prompts(request.prompt, add_special_tokens)
            tokenize = functools.partial(self._encode_prompts, request.prompt, add_special_tokens)
        elif request.prompt_token_ids is not None:
            if request.documents:
                raise ApiError("documents cannot be combined with prompt_token_ids", "documents")
            return self._encode_prompts([request.prompt_token_ids], add_special_tokens)
        else:
            tokenize = functools.partial(self._encode_chat, request, add_special_tokens)
        if self._tokenizer is None:
            raise ApiError("the server runs with skip_tokenizer_init: send token ids", "prompt")
        pool = self._long_prompt_pool if body_bytes > LONG_BODY_BYTES else self._short_prompt_pool
        return await asyncio.get_running_loop().run_in_executor(pool, tokenize)

    def _create_chat_encoder(self, has_tools: bool) -> ChatEncoder:
        if not (self._chat_template or self._tokenizer.chat_template):
            raise ApiError(
                "the model has no chat template: start the server with --chat_template, "
                "or use /v1/completions",
                "messages",
            )
        try:
            # A tokenizer may have a separate template for tools.
            template = self._tokenizer.get_chat_template(self._chat_template, has_tools or None)
            return ChatEncoder(self._tokenizer, template, self._encode_text)
        except ValueError as error:  # Several named templates, and no default.
            raise ApiError(str(error), "messages") from None

    def _encode_chat(self, request: ChatRequest, add_special_tokens: bool) -> list[list[int]]:
        # Variables share a namespace with options such as `chat_template`, which executes Jinja.
        if reserved := self._template_options.intersection(request.chat_template_kwargs):
            raise ApiError(f"{min(reserved)!r} is not a template variable", "chat_template_kwargs")
        defaults = {"enable_thinking": False} if request.reasoning_effort == "none" else {}
        inputs = request.model_dump(include={"messages", "tools"}, exclude_none=True)
        has_tools = bool(request.tools) or any(message.tool_calls for message in request.messages)
        assert self.tool_prompter is not None
        messages, tools = self.tool_prompter.prepare_inputs(
            inputs["messages"], [] if request.tool_choice.mode == "none" else inputs["tools"]
        )
        try:
            token_ids = self._get_chat_encoder(has_tools).encode_messages(
                messages,
                tools=tools,
                documents=request.documents,
                add_generation_prompt=(
                    request.add_generation_prompt and not request.continue_final_message
                ),
                continue_final_message=request.continue_final_message,
                **(defaults | request.chat_template_kwargs),
            )
        except RequestError as error:
            raise ApiError(str(error), error.param) from None
        if add_special_tokens:
            token_ids = self._add_special_tokens(token_ids)
        self._check_length(len(token_ids))
        return [token_ids]

    def _add_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Surround `token_ids` with the tokens that the tokenizer adds around any text."""
        sample = self._tokenizer.backend_tokenizer.encode("a")
        start = sample.sequence_ids.index(0)
        return sample.ids[:start] + token_ids + sample.ids[start + sample.sequence_ids.count(0) :]

    def _encode_prompts(self, prompts: list[Prompt], add_special_tokens: bool) -> list[list[int]]:
        encoded = []
        for prompt in prompts:
            if isinstance(prompt, str):
                encoded.append(self._encode_text(prompt, add_special_tokens))
            else:
                self._check_length(len(prompt))
                encoded.append(prompt)
        return encoded

    def _encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > self._max_chars:
            raise self._create_length_error(f"{len(text)} characters")
        # Of the tokenizer's calls, the batch ones release the GIL.
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        self._check_length(len(encoding))
        return encoding.ids

    def _check_length(self, num_tokens: int) -> None:
        if num_tokens >= self._max_seq_len:
            raise self._create_length_error(f"{num_tokens} tokens")

    def _create_length_error(self, size: str) -> ApiError:
        return ApiError(
            f"a prompt of {size} leaves no output capacity in the maximum context length of "
            f"{self._max_seq_len} tokens",
            "prompt",
        )
