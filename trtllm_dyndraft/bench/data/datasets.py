"""The data sets that every benchmark can draw samples from."""

from __future__ import annotations

import functools
import heapq
import json
import logging
import random
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError

from trtllm_dyndraft.bench.data.prompts import (
    CONVERSATION_FIELDS,
    get_prompt_fields,
    parse_first_exchange,
    parse_output_len,
    parse_response_format,
    parse_row_prompt,
    split_turns,
    validate_response_format,
    wrap_json_schema,
)
from trtllm_dyndraft.bench.data.rows import Row, get_file_label, open_text, read_rows
from trtllm_dyndraft.bench.data.samples import Chat, Sample, is_valid_unicode

logger = logging.getLogger(__name__)

DEFAULT_NUM_PROMPTS = 128
DEFAULT_LEN = 256
DEFAULT_VOCAB_SIZE = 32_000
# The limits that vLLM's and SGLang's benchmarks put on ShareGPT, so that results are comparable.
SHAREGPT_MIN_LEN, SHAREGPT_MAX_PROMPT_LEN, SHAREGPT_MAX_TOTAL_LEN = 4, 1024, 2048

_FINITE_FLOAT = TypeAdapter(FiniteFloat)
_LENGTH_FLAGS = {"input_len", "range_ratio", "prefix_len"}
_TEXT_FLAGS = {"dataset_path", "chat_template"}
_ROW_FLAGS = _TEXT_FLAGS | {"prompt_template", "max_turns", "json_schema"}
_FLAGS_BY_FORMAT = {
    "random": _LENGTH_FLAGS | {"vocab_size"},
    "sonnet": _TEXT_FLAGS | _LENGTH_FLAGS,
    "sharegpt": _TEXT_FLAGS,
    "burstgpt": {"dataset_path", "vocab_size"},
    "custom": _ROW_FLAGS,
    "hf": _ROW_FLAGS | {"hf_subset", "hf_split"},
}
"""The flags that apply to a format, in addition to those that apply to every format."""


class Dataset(BaseModel):
    """The source of the prompts. Each field is a flag of every benchmark."""

    model_config = ConfigDict(extra="forbid")

    dataset_name: Literal["random", "sharegpt", "sonnet", "burstgpt", "hf", "custom"] | None = (
        Field(None, description="Default: custom with --dataset-path, else random.")
    )
    dataset_path: str | None = Field(None, description="A file; for hf, a hub name or a directory.")
    num_prompts: int | None = Field(None, gt=0, description="Number of prompts to draw.")
    input_len: int | None = Field(None, gt=0, description="Prompt tokens. Default: 256.")
    output_len: int | None = Field(
        None, gt=0, description="Maximum output tokens. Default: the data's own, else 256."
    )
    range_ratio: float | None = Field(
        None, ge=0, lt=1, description="Vary both lengths uniformly by this fraction, up and down."
    )
    prefix_len: int | None = Field(None, ge=0, description="Shared tokens before each prompt.")
    vocab_size: int | None = Field(
        None, gt=0, description="Bounds random token ids. Default: the model's, else 32000."
    )
    prompt_template: str | None = Field(
        None, description=r"Build each prompt from a row's fields: 'Add types:\n{prompt}'."
    )
    max_turns: int | None = Field(
        None, gt=0, description="Send up to this many user messages of a row, each after a reply."
    )
    json_schema: str | None = Field(None, description="A schema file that constrains every output.")
    chat_template: bool | None = Field(None, description="Send text as a chat. Default: yes.")
    ignore_eos: bool | None = Field(
        None, description="Always generate the full length. Default: yes, except custom and hf."
    )
    hf_subset: str | None = Field(None, description="The hub data set's configuration.")
    hf_split: str | None = Field(None, description="Default: its first split.")
    seed: int = Field(0, ge=0, description="Seeds the prompts, the arrivals and the sampling.")

    @property
    def name(self) -> str:
        return self.dataset_name or ("custom" if self.dataset_path else "random")

    @property
    def label(self) -> str:
        """A short name for tables: the file's, where there is one."""
        if self.name == "random":
            return self.name
        return get_file_label(self.dataset_path or "") or self.name

    @property
    def input_paths(self) -> list[str | None]:
        return [self.dataset_path, self.json_schema]

    def model_post_init(self, context: Any, /) -> None:
        """Validate the flags. A pydantic validator would run again for each enclosing report."""
        if context:  # From `load_report`: a stored `dataset_path` need not exist on this machine.
            return
        if self.name != "random" and not self.dataset_path:
            raise ValueError(f"--dataset-name {self.name} needs --dataset-path")
        if self.name not in ("random", "hf") and not Path(self.dataset_path or "").exists():
            raise ValueError(f"{self.dataset_path} does not exist")
        if self.max_turns and self.chat_template is False:
            raise ValueError("--max-turns needs the chat template: remove --no-chat-template")
        inapplicable_flags = set().union(*_FLAGS_BY_FORMAT.values()) - _FLAGS_BY_FORMAT[self.name]
        for flag in self.model_dump(include=inapplicable_flags, exclude_none=True):
            logger.warning("--%s does not apply to %s data", flag.replace("_", "-"), self.name)

    def validate_rows(self) -> None:
        """Raise ValueError for an invalid row or an empty file. This needs no model or tokenizer.

        Every row of a file is validated. Of hf and burstgpt data, only the rows of a draw are.
        """
        sampler = _DatasetSampler(self, self.num_prompts or DEFAULT_NUM_PROMPTS)
        if self.name != "random" and not sampler.read_rows():
            raise ValueError(f"{self.dataset_path} has no usable rows")

    def draw_samples(
        self, count: int, tokenizer: Any = None, vocab_size: int | None = None
    ) -> list[Sample]:
        """Draw `num_prompts` samples, or `count` if that is unset. Too few rows are repeated."""
        count = self.num_prompts or count
        vocab_size = self.vocab_size or vocab_size or getattr(tokenizer, "vocab_size", None)
        sampler = _DatasetSampler(self, count, tokenizer, vocab_size or DEFAULT_VOCAB_SIZE)
        samples = list(islice(sampler.generate_samples(), count))
        if not samples:
            raise ValueError(f"{self.dataset_path} has no usable rows")
        if self.num_prompts and len(samples) < count:
            if samples[0].arrival_s is not None:
                logger.warning("%s has only %d usable rows", self.dataset_path, len(samples))
            else:
                logger.warning("%s has %d usable rows: repeating", self.dataset_path, len(samples))
                samples = list(islice(cycle(samples), count))
        return [self._apply_overrides(sample) for sample in samples]

    def _apply_overrides(self, sample: Sample) -> Sample:
        if self.chat_template is False and isinstance(sample.prompt, Chat):
            sample = replace(sample, prompt=sample.prompt.text)
        if self.ignore_eos and sample.response_format not in (None, {"type": "text"}):
            raise ValueError("--ignore-eos cannot extend an output that a response format ends")
        return sample if self.ignore_eos is None else replace(sample, ignore_eos=self.ignore_eos)


class _DatasetSampler:
    """One seeded draw from a data set.

    Each format has `sample_FORMAT`, and `read_FORMAT` if its rows are not yet samples.
    """

    def __init__(
        self,
        options: Dataset,
        count: int,
        tokenizer: Any = None,
        vocab_size: int = DEFAULT_VOCAB_SIZE,
    ) -> None:
        self.options, self.path = options, Path(options.dataset_path or "")
        self.count, self.rng = count, random.Random(options.seed)
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.generate_samples = getattr(self, f"sample_{options.name}")
        self.read_rows = getattr(self, f"read_{options.name}", self.generate_samples)
        """Reads and validates the data, without a tokenizer."""

    def sample_random(self) -> Iterator[Sample]:
        prefix = self._sample_token_ids(self.options.prefix_len or 0)
        while True:
            prompt = prefix + self._sample_token_ids(self._sample_length(self.options.input_len))
            yield Sample(prompt, self._sample_length(self.options.output_len), ignore_eos=True)

    def read_sonnet(self) -> list[str]:
        with open_text(self.path) as file:
            return [line.rstrip() + "\n" for line in file if line.strip()]

    def sample_sonnet(self) -> Iterator[Sample]:
        """Yield passages that start at a random line, with the file's start as their prefix."""
        lines = self.read_sonnet()

        def encode_passage(start: int, length: int) -> list[int]:
            passage = (lines[index % len(lines)] for index in range(start, start + length))
            return list(islice(chain.from_iterable(map(self._encode_text, passage)), length))

        prefix = encode_passage(0, self.options.prefix_len or 0) if lines else []
        while lines:
            start = self.rng.randrange(len(lines))
            body = encode_passage(start, self._sample_length(self.options.input_len))
            prompt = Chat.from_user_text(self.tokenizer.decode(prefix + body))
            yield Sample(prompt, self._sample_length(self.options.output_len), ignore_eos=True)

    def read_sharegpt(self) -> list[tuple[Chat, str]]:
        """Select more than `count` exchanges: only tokenization shows which are within limits."""
        exchanges = map(parse_first_exchange, read_rows(self.path, CONVERSATION_FIELDS))
        return self._select_random(filter(None, exchanges), 4 * self.count + 256)

    def sample_sharegpt(self) -> Iterator[Sample]:
        """Yield each conversation's first prompt, with its reply's length as `output_len`."""
        for chat, reply in self.read_sharegpt():
            if not is_valid_unicode(chat.text + reply):
                continue
            input_len = len(self._encode_text(chat.text))
            output_len = self.options.output_len or len(self._encode_text(reply))
            reply_fits = SHAREGPT_MIN_LEN <= output_len <= SHAREGPT_MAX_TOTAL_LEN - input_len
            if SHAREGPT_MIN_LEN <= input_len <= SHAREGPT_MAX_PROMPT_LEN and (
                reply_fits or self.options.output_len
            ):
                yield Sample(chat, output_len, ignore_eos=True)

    def read_burstgpt(self) -> list[tuple[float, int, int]]:
        """Return (timestamp, input_len, output_len) of the first `count` successful requests."""
        requests = (
            (
                _parse_timestamp(row),
                row.parse_count("request tokens"),
                row.parse_count("response tokens"),
            )
            for row in read_rows(self.path, ["timestamp", "request tokens", "response tokens"])
        )
        # BurstGPT logs a failed request with a length of 0.
        return sorted(islice((request for request in requests if all(request[1:])), self.count))

    def sample_burstgpt(self) -> Iterator[Sample]:
        """Yield random token ids at the recorded lengths and arrival times."""
        requests = self.read_burstgpt()
        for timestamp, input_len, output_len in requests:
            prompt, arrival_s = self._sample_token_ids(input_len), timestamp - requests[0][0]
            yield Sample(prompt, self.options.output_len or output_len, True, arrival_s)

    def sample_custom(self) -> list[Sample]:
        rows = read_rows(self.path, get_prompt_fields(self.options.prompt_template))
        return self._select_random(map(self._parse_sample, rows), self.count)

    def sample_hf(self) -> list[Sample]:
        try:
            import datasets
        except ImportError:
            raise ValueError(
                "--dataset-name hf needs an extra: pip install 'trtllm_dyndraft[datasets]'"
            ) from None
        get_prompt_fields(self.options.prompt_template)
        name, split = self.options.dataset_path, self.options.hf_split
        try:
            loaded = datasets.load_dataset(name, self.options.hf_subset, split=split)
        except datasets.exceptions.DatasetsError as error:
            raise ValueError(f"{name} cannot be loaded: {error.__cause__ or error}") from error
        table = loaded if split else next(iter(loaded.values()))
        return [
            self._parse_sample(Row(f"{name}, row {index + 1}", table[index]))
            for index in self._select_random(range(len(table)), self.count)
        ]

    def _parse_sample(self, row: Row) -> Sample:
        row_output_len = parse_output_len(row)
        prompt = parse_row_prompt(row, self.options.prompt_template)
        sample = Sample(
            prompt,
            self.options.output_len or row_output_len or DEFAULT_LEN,
            response_format=self._response_format or parse_response_format(row),
        )
        if not (self.options.max_turns and isinstance(prompt, Chat)):
            return sample
        chat, texts = split_turns(row, prompt)
        later_turns = tuple(texts[: self.options.max_turns - 1])
        return replace(sample, prompt=chat, chat=chat, later_turns=later_turns)

    @functools.cached_property
    def _response_format(self) -> dict[str, Any] | None:
        if not (path := self.options.json_schema):
            return None
        with open_text(Path(path)) as file:
            try:
                return validate_response_format(wrap_json_schema(json.load(file)))
            except (ValueError, RecursionError) as error:
                raise ValueError(f"--json-schema {path} is not a JSON schema: {error}") from None

    def _select_random[T](self, items: Iterable[T], count: int) -> list[T]:
        """Select uniformly in one pass and O(count) memory. A smaller count gives a prefix."""
        return heapq.nsmallest(count, items, key=lambda _: self.rng.random())

    def _sample_length(self, mean_length: int | None) -> int:
        mean_length = mean_length or DEFAULT_LEN
        max_deviation = int(mean_length * (self.options.range_ratio or 0))
        return self.rng.randint(mean_length - max_deviation, mean_length + max_deviation)

    def _sample_token_ids(self, length: int) -> list[int]:
        return self.rng.choices(range(self.vocab_size), k=length)

    def _encode_text(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(
                f"{self.options.name} data needs a tokenizer to measure its lengths: "
                "give bench serve --tokenizer, or remove skip_tokenizer_init"
            )
        return self.tokenizer.encode(text, add_special_tokens=False)


def _parse_timestamp(row: Row) -> float:
    try:
        return _FINITE_FLOAT.validate_python(str(row["timestamp"]))
    except ValidationError:
        raise row.make_error(
            f"timestamp is {reprlib.repr(row['timestamp'])}: expected seconds, as in 1234.5"
        ) from None
