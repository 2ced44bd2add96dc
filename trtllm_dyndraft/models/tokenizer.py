"""Loads a model's tokenizer, and checks that the embedded engine can use it."""

from pathlib import Path
from typing import Any

from trtllm_dyndraft.core.checkpoint_paths import find_local_directory


def load_tokenizer(source: Any, revision: str | None = None) -> Any:
    """Return the tokenizer of a directory or a hub name, or `source` if it is a tokenizer."""
    tokenizer = _read_tokenizer(str(source), revision) if isinstance(source, str | Path) else source
    is_fast = hasattr(tokenizer, "backend_tokenizer")
    # For a directory without tokenizer files, transformers may return an empty tokenizer.
    if not is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(
            f"tokenizer={source!r:.200} has no vocabulary: the embedded engine needs a tokenizer "
            "with a tokenizer.json, or skip_tokenizer_init"
        )
    # A tokenizer.json may be saved with either of these on, which would alter prompts silently.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _read_tokenizer(source: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.utils import cached_file

    location = find_local_directory(source) or source
    try:
        # AutoTokenizer selects a model-specific class, which keeps only the vocabulary of
        # tokenizer.json and substitutes its own normalizer, pre-tokenizer and decoder.
        tokenizer_file = cached_file(
            location,
            "tokenizer.json",
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        loader: Any = PreTrainedTokenizerFast if tokenizer_file else AutoTokenizer
        return loader.from_pretrained(location, revision=revision, trust_remote_code=False)
    except Exception as error:  # For an invalid file, tokenizers raises Exception itself.
        cause = str(error).partition("\n")[0].strip()
        raise ValueError(
            f"{source} has no tokenizer that loads from tokenizer.json and tokenizer_config.json "
            f"({cause}): name one with `tokenizer`, or set skip_tokenizer_init and send token ids"
        ) from error
