"""Reads the files of a checkpoint from a local directory or the Hugging Face Hub."""

import json
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from pydantic_core import from_json
from safetensors import safe_open
from torch import Tensor

from trtllm_dyndraft.core.checkpoint_paths import find_local_directory
from trtllm_dyndraft.models.config import Json

type TensorReaders = dict[str, Callable[[], Tensor]]

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    *(f"{name}.index.json" for name in _WEIGHT_FILES),
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
]


class Checkpoint:
    """`source` is a directory, a hub name or `builtin:NAME`. Weights are downloaded lazily."""

    def __init__(self, source: str | Path, revision: str | None = None) -> None:
        self.name = str(source)
        directory = find_local_directory(self.name)
        self._is_remote = directory is None
        self.directory = directory or self._download_files(_METADATA_FILES, revision)
        if not (self.directory / "config.json").is_file():
            raise ValueError(f"{self.name} has no config.json: expected a Hugging Face checkpoint")
        self.config = self.read_json("config.json")

    def read_json(self, name: str) -> Json:
        """Return the JSON object in the file `name`, or {} if there is no such file."""
        path = self.directory / name
        data = path.read_bytes() if path.is_file() else b"{}"
        try:
            # from_json limits the nesting depth, so no later recursion can overflow the stack.
            content = from_json(data.decode(json.detect_encoding(data)))
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def open_tensors(self) -> TensorReaders:
        """Return, for each tensor name, a function that maps the tensor into host memory."""
        for name in _WEIGHT_FILES:
            shards = self._list_shards(f"{name}.index.json")
            if self._is_remote:  # A snapshot directory is named after its commit.
                self._download_files(shards or [name], revision=self.directory.name)
            if shards or (self.directory / name).is_file():
                files = (_open_weight_file(self.directory / file) for file in shards or [name])
                return {key: read for readers in files for key, read in readers.items()}
        raise ValueError(
            f"{self.name} has no {' or '.join(_WEIGHT_FILES)}. "
            "For random weights, use load_format='dummy'."
        )

    def _list_shards(self, index_name: str) -> list[str]:
        weight_map = self.read_json(index_name).get("weight_map", {})
        if not isinstance(weight_map, dict) or not all(
            isinstance(shard, str) for shard in weight_map.values()
        ):
            raise ValueError(
                f"{self.directory / index_name}: weight_map must map tensor names to file names"
            )
        return sorted(set(weight_map.values()))

    def _download_files(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        try:
            directory = snapshot_download(self.name, revision=revision, allow_patterns=patterns)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{self.name} is not a directory, and could not be fetched from the hub: {error}"
            ) from error
        return Path(directory)


def _open_weight_file(path: Path) -> TensorReaders:
    if not path.is_file():
        raise ValueError(f"{path} is missing, though the checkpoint's index names it")
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
            return {name: partial(_read_safetensor, path, name) for name in names}
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {name: tensor.detach for name, tensor in tensors.items()}
    except (pickle.UnpicklingError, AttributeError):
        raise ValueError(
            f"{path} holds more than named tensors, and is not loaded. Save it as safetensors."
        ) from None
    except PermissionError:
        raise
    except Exception as error:  # The exception type depends on where the file is truncated.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is damaged or incomplete: {cause}") from error


def _read_safetensor(path: Path, name: str) -> Tensor:
    # One memory map per tensor, so that tensors already copied do not stay resident.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
