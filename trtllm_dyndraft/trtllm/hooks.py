"""The wrappers around TensorRT-LLM's methods. Either all are installed, or none.

A wrapper acts only for an LLM that carries `ExtensionSettings`. It takes the original method and
`self`, and then the parameters that TensorRT-LLM's method must start with.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from trtllm_dyndraft.trtllm import layout
from trtllm_dyndraft.trtllm.controller import Controller
from trtllm_dyndraft.trtllm.layout import EXECUTOR, GRAPH_LISTER, GRAPH_RUNNER, Name
from trtllm_dyndraft.trtllm.settings import ExtensionSettings
from trtllm_dyndraft.trtllm.versions import UnsupportedError, require_supported_version

type Method = Callable[..., Any]

_CONTROLLER_ATTRIBUTE = "dyndraft_controller"
"""Set on the executor and on its graph runner."""
_running_controller: ContextVar[Controller | None] = ContextVar("controller", default=None)
"""The controller of the executor loop in this thread, for objects with no link to an executor."""


def _get_controller(owner: Any) -> Controller | None:
    return getattr(owner, _CONTROLLER_ATTRIBUTE, None)


def _init_executor(
    original: Method,
    executor: Any,
    resource_manager: Any,
    scheduler: Any,
    model_engine: Any,
    sampler: Any,
    dist: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Create the controller before the executor warms up and captures its CUDA graphs."""
    if settings := ExtensionSettings.from_llm_args(model_engine.llm_args):
        log = importlib.import_module("tensorrt_llm.logger").logger.info
        controller = Controller(settings, model_engine, dist, log)
        for owner in (executor, model_engine.cuda_graph_runner):
            setattr(owner, _CONTROLLER_ATTRIBUTE, controller)
    original(executor, resource_manager, scheduler, model_engine, sampler, dist, *args, **kwargs)


def _fetch_requests(original: Method, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs before the scheduler in each of the three executor loops."""
    new_requests = original(executor, *args, **kwargs)
    if (controller := _get_controller(executor)) and controller.drafts:
        controller.drafts.reserve_max_width(executor.active_requests)
    return new_requests


def _choose_draft_len(original: Method, executor: Any, scheduled_batch: Any) -> None:
    """Call the original with a schedule of one entry, so that it pads and truncates as usual."""
    controller = _get_controller(executor)
    _running_controller.set(controller)
    if controller is None:
        return original(executor, scheduled_batch)
    spec_config = executor.model_engine.spec_config
    if choice := controller.choose_draft_len(scheduled_batch, is_warmup=executor.is_warmup):
        schedule = spec_config.draft_len_schedule
        spec_config.draft_len_schedule = {scheduled_batch.batch_size: choice.draft_len}
    try:
        original(executor, scheduled_batch)
    finally:
        if choice:
            spec_config.draft_len_schedule = schedule
    # The acceptance gate may have lowered the length. Since 1.4 it is on the executor.
    owner = executor if hasattr(executor, "runtime_draft_len") else executor.model_engine
    return controller.start_step(executor, scheduled_batch, choice, owner.runtime_draft_len)


def _update_requests(
    original: Method, executor: Any, sample_state: Any, *args: Any, **kwargs: Any
) -> None:
    """Read the step's results. The original waits for the GPU, so this adds no synchronization."""
    controller = _get_controller(executor)
    if controller is None or executor.is_warmup:
        return original(executor, sample_state, *args, **kwargs)
    # The original skips a request that has finished, which keeps an earlier step's counts.
    previous_lens = {
        request.py_request_id: request.get_num_tokens(0)
        for request in sample_state.requests
        if request.state.name != "GENERATION_COMPLETE" and not request.is_dummy
    }
    original(executor, sample_state, *args, **kwargs)
    return controller.finish_step(executor, sample_state.requests, previous_lens)


def _shut_down(original: Method, executor: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(executor, *args, **kwargs)
    finally:
        if controller := _get_controller(executor):
            controller.close()


def _list_graphs(original: Method, owner: Any, *args: Any, **kwargs: Any) -> Any:
    shapes, controller = original(owner, *args, **kwargs), _get_controller(owner.cuda_graph_runner)
    return controller.graphs.add_shapes(shapes) if controller and controller.graphs else shapes


def _capture_graphs(original: Method, engine: Any, *args: Any, **kwargs: Any) -> None:
    """Undo capture's change to the draft length: the warm-up that follows assumes the maximum."""
    original(engine, *args, **kwargs)
    if (controller := _get_controller(engine.cuda_graph_runner)) and controller.graphs:
        engine.runtime_draft_len = controller.graphs.max_draft_len


def _pad_batch(
    original: Method, runner: Any, batch: Any, resource_manager: Any, runtime_draft_len: int
) -> int:
    """Pad at every length with the padding request of `max_draft_len`.

    TensorRT-LLM keeps one padding request per length, but its slot pools have one spare slot.
    """
    controller = _get_controller(runner)
    if not (controller and (graphs := controller.graphs)):
        return original(runner, batch, resource_manager, runtime_draft_len)
    graphs.draft_len = runtime_draft_len
    try:
        num_padding = original(runner, batch, resource_manager, graphs.max_draft_len)
    finally:
        graphs.draft_len = graphs.max_draft_len
    for request in runner.padding_dummy_requests.values():
        request.py_draft_tokens = [1] * (graphs.get_tokens_per_step(runtime_draft_len) - 1)
    return num_padding


def _round_up_batch_size(original: Method, runner: Any, batch_size: int, draft_len: int) -> int:
    """Replace TensorRT-LLM's search, which assumes one length per batch size."""
    controller = _get_controller(runner)
    if not (controller and (graphs := controller.graphs)):
        return original(runner, batch_size, draft_len)
    # `_pad_batch` passes `max_draft_len`. For other lengths, 0 prevents another padding request.
    return graphs.round_up_batch_size(batch_size) if draft_len == graphs.max_draft_len else 0


def _replay_graph(original: Method, runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Record the replay, since a step without a graph runs eagerly with no message."""
    if controller := _get_controller(runner):
        controller.steps.record_graph_replay()
    return original(runner, *args, **kwargs)


def _write_padding_probs(
    original: Method, metadata: Any, padding_slot_ids: list[int], draft_len: int
) -> None:
    controller = _running_controller.get()
    if controller and controller.drafts:
        return controller.drafts.write_padding_probs(metadata.draft_probs, draft_len)
    return original(metadata, padding_slot_ids, draft_len)


def _allocate_suffix_workspace(original: Method, manager: Any, max_draft_len: int) -> None:
    """Give the draft buffer the row stride that the kernel writes: the current draft length.

    TensorRT-LLM slices a buffer of the maximum length, so it misreads all rows but the first.
    """
    original(manager, max_draft_len)
    if max_draft_len:
        tokens = manager._gpu_draft_tokens
        manager._gpu_draft_tokens = tokens.as_strided(
            (len(tokens), max_draft_len), (max_draft_len, 1)
        )


def _declare_hook(owners: layout.ClassPaths, method: str, wrapper: Method) -> tuple[Name, Method]:
    parameters = list(inspect.signature(wrapper).parameters)[2:]
    expected = [*parameters[:-2], "*"] if "kwargs" in parameters else parameters
    return Name(owners, method, expected), wrapper


HOOKS = (
    _declare_hook(EXECUTOR, "__init__", _init_executor),
    _declare_hook(EXECUTOR, "_fetch_and_activate_new_requests", _fetch_requests),
    _declare_hook(EXECUTOR, "_handle_dynamic_draft_len", _choose_draft_len),
    _declare_hook(EXECUTOR, "_update_requests", _update_requests),
    _declare_hook(EXECUTOR, "shutdown", _shut_down),
    _declare_hook(GRAPH_LISTER, "_get_graphs_to_capture", _list_graphs),
    _declare_hook(GRAPH_RUNNER, "_get_padded_batch", _pad_batch),
    _declare_hook(GRAPH_RUNNER, "_round_up_batch_size_with_draft_len", _round_up_batch_size),
    _declare_hook(GRAPH_RUNNER, "replay", _replay_graph),
)
REQUIRED_NAMES = (*(name for name, _ in HOOKS), *layout.REQUIRED_NAMES)
OPTIONAL_HOOKS = (
    (layout.REJECTION_SAMPLING_NAMES[0], _write_padding_probs),
    (layout.SUFFIX_AUTOMATON_NAMES[0], _allocate_suffix_workspace),
    (layout.GRAPH_CAPTURE_NAME, _capture_graphs),
)
"""Installed where the method exists: see `layout.OPTIONAL_NAMES`."""


@functools.cache
def install_hooks() -> None:
    """Wrap every method, once per process, or raise without wrapping any."""
    version = require_supported_version()
    if errors := [
        f"{name}: {error}" for name, error in layout.check_names(REQUIRED_NAMES) if error
    ]:
        raise UnsupportedError(
            f"TensorRT-LLM {version} does not have what the hooks need ({'; '.join(errors)}). "
            'Install a release of 1.3 or later that does, or use engine="embedded". '
            "`trtllm-dyndraft doctor` checks an installation"
        )
    for name, wrapper in (*HOOKS, *OPTIONAL_HOOKS):
        if layout.has_names([name]):
            owner = layout.find_owner(name)
            setattr(owner, name.attribute, _wrap_method(getattr(owner, name.attribute), wrapper))


def _wrap_method(original: Method, wrapper: Method) -> Method:
    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call_wrapper
