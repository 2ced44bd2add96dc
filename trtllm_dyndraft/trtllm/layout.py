"""Finds TensorRT-LLM's classes, and checks the names and signatures that the extension uses."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

type ClassPaths = tuple[str, ...]
"""Where a class has been under `tensorrt_llm._torch`, newest first."""

EXECUTOR = ("pyexecutor.py_executor.PyExecutor",)
GRAPH_RUNNER = ("pyexecutor.cuda_graph_runner.CUDAGraphRunner",)
SPEC_METADATA = ("speculative.interface.SpecMetadata",)
_MODEL_ENGINE = ("pyexecutor.model_engine.PyTorchModelEngine",)
_REQUEST = ("pyexecutor.py_executor.LlmRequest",)
_BATCH = ("pyexecutor.py_executor.ScheduledRequests",)
GRAPH_LISTER = (
    "pyexecutor.engine.runners.decoder.graphs.DecoderCudaGraphs",
    "pyexecutor.engine.runners.decoder.runner.DecoderRunner",
    *_MODEL_ENGINE,
)


class Name(NamedTuple):
    """An attribute of one of TensorRT-LLM's classes."""

    owners: ClassPaths
    attribute: str
    parameters: Sequence[str] | None = None
    """A method's parameters after `self`. A final "*" stands for any further ones."""


def _list_names(owners: ClassPaths, attributes: str) -> list[Name]:
    return [Name(owners, attribute) for attribute in attributes.split()]


REQUIRED_NAMES = (
    Name((*EXECUTOR, *_MODEL_ENGINE), "runtime_draft_len"),
    *_list_names(EXECUTOR, "is_warmup active_requests kv_cache_manager model_engine"),
    *_list_names(_MODEL_ENGINE, "llm_args spec_config max_seq_len cuda_graph_runner"),
    *_list_names(GRAPH_RUNNER, "enabled supported_batch_sizes padding_dummy_requests"),
    *_list_names(
        _REQUEST,
        "py_request_id py_draft_tokens py_num_accepted_draft_tokens is_dummy get_num_tokens "
        "context_chunk_size is_generation_in_progress_state",
    ),
    *_list_names(_BATCH, "batch_size context_requests generation_requests"),
    Name(("pyexecutor.py_executor.SampleState",), "requests"),
    Name(("pyexecutor.py_executor.LlmRequestState",), "GENERATION_COMPLETE"),
    Name(("pyexecutor.py_executor.KVCacheManagerV2",), "try_allocate_generation", ["req"]),
    Name(("pyexecutor.py_executor.KVCacheManagerV2",), "revert_allocate_generation", ["req"]),
)
"""What the hooks read or call."""
REJECTION_SAMPLING_NAMES = (
    Name(SPEC_METADATA, "write_padding_onehot_draft_probs", ["padding_slot_ids", "draft_len"]),
    Name(SPEC_METADATA, "draft_probs"),
    Name(_REQUEST, "py_seq_slot"),
)
_SUFFIX_AUTOMATON = ("speculative.suffix_automaton.SuffixAutomatonManager",)
SUFFIX_AUTOMATON_NAMES = (
    Name(_SUFFIX_AUTOMATON, "_ensure_workspace", ["max_draft_len"]),
    Name(_SUFFIX_AUTOMATON, "_gpu_draft_tokens"),
)
_GUIDED_DECODER = ("pyexecutor.guided_decoder.CapturableGuidedDecoder",)
GUIDED_DECODING_NAMES = (
    Name(_GUIDED_DECODER, "add_batch", ["scheduled_requests", "new_tokens", "runtime_draft_len"]),
)
GRAPH_CAPTURE_NAME = Name(_MODEL_ENGINE, "_capture_generation_cuda_graphs")
OPTIONAL_NAMES = {
    "rejection sampling needs a fixed draft length": REJECTION_SAMPLING_NAMES,
    "guided decoding needs a fixed draft length": GUIDED_DECODING_NAMES,
    "SA needs a fixed draft length": SUFFIX_AUTOMATON_NAMES,
    "versions with a decoder runner do not need it": (GRAPH_CAPTURE_NAME,),
}
"""By what follows if one is missing."""


def find_owner(name: Name) -> type | None:
    """Return the first of `name.owners` that has the attribute."""
    for path in name.owners:
        module_name, _, class_name = f"tensorrt_llm._torch.{path}".rpartition(".")
        try:
            owner = getattr(importlib.import_module(module_name), class_name, None)
        except ModuleNotFoundError as error:
            if not module_name.startswith(error.name or "?"):
                raise  # The module exists, but one of its own imports fails.
            continue
        if owner and (hasattr(owner, name.attribute) or name.attribute in _list_fields(owner)):
            return owner
    return None


def check_names(names: Iterable[Name]) -> Iterator[tuple[str, str | None]]:
    """Yield each name as `Class.attribute`, with an error message or None."""
    for name in names:
        owner = find_owner(name)
        class_name = owner.__name__ if owner else name.owners[-1].rpartition(".")[2]
        yield (
            f"{class_name}.{name.attribute}",
            _check_signature(owner, name) if owner else "not found",
        )


def has_names(names: Iterable[Name]) -> bool:
    return not any(error for _, error in check_names(names))


def _list_fields(owner: type) -> tuple[str, ...]:
    """Return a dataclass's fields, and the attribute names that `__init__` uses."""
    code = getattr(inspect.unwrap(owner.__init__), "__code__", None)  # type: ignore[misc]
    return (*getattr(owner, "__dataclass_fields__", ()), *(code.co_names if code else ()))


def _check_signature(owner: type, name: Name) -> str | None:
    if (expected := name.parameters) is None:
        return None
    actual = list(inspect.signature(getattr(owner, name.attribute)).parameters)[1:]
    compared = [*actual[: len(expected) - 1], "*"] if "*" in expected else actual
    if compared == list(expected):
        return None
    return f"takes ({', '.join(actual)}), not ({', '.join(expected)})"
