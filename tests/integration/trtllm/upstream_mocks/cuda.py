"""Puts CUDA tensors on the CPU, and CUDA events and graphs on the simulated GPU."""

import contextlib
import functools
from collections import defaultdict
from types import SimpleNamespace

import torch
from cuda.bindings import runtime

from tests.integration.trtllm.simulation.gpu import GPU
from tests.integration.trtllm.simulation.ranks import WORLD

MEMORY_BYTES = 1 << 28
FACTORIES = ("zeros", "ones", "full", "arange", "tensor", "as_tensor", "rand", "randn", "randint")
FACTORIES += ("zeros_like", "ones_like", "full_like")


class Event:
    def __init__(self, *args, **kwargs):
        self._timestamp = 0.0

    def record(self, stream=None):
        self._timestamp = GPU.busy_until

    def synchronize(self):
        GPU.wait_until(self._timestamp)

    def query(self):
        return self._timestamp <= WORLD.now

    def wait(self, stream=None):
        pass

    def elapsed_time(self, end):
        return 1000 * (end._timestamp - self._timestamp)


class Stream:
    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        GPU.wait_until(GPU.busy_until)

    def wait_stream(self, stream):
        pass

    wait_event = wait_stream


class CUDAGraph:
    """Replays by calling `function`, which the model's mock sets during capture."""

    current = None
    """The graph that is being captured or replayed."""
    function = None

    @contextlib.contextmanager
    def activate(self, **options):
        CUDAGraph.current = self
        try:
            yield
        finally:
            CUDAGraph.current = None

    def replay(self):
        with self.activate():
            self.function()

    def pool(self):
        return None

    def reset(self):
        self.function = None


def replace_device(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


def redirect_to_cpu(function):
    @functools.wraps(function)
    def wrapper(*args, pin_memory=None, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = "cpu" if kwargs["device"] == 0 else replace_device(kwargs["device"])
        return function(*map(replace_device, args), **kwargs)

    return wrapper


def return_constant(value):
    return lambda *args, **kwargs: value


def install_mocks():
    torch.set_num_threads(1)
    for name in FACTORIES:
        setattr(torch, name, redirect_to_cpu(getattr(torch, name)))
    torch.empty, torch.empty_like = torch.zeros, torch.zeros_like
    torch.Tensor.to = redirect_to_cpu(torch.Tensor.to)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.record_stream = return_constant(None)
    properties = SimpleNamespace(
        name="Simulated GPU", major=9, minor=0, total_memory=MEMORY_BYTES, multi_processor_count=1
    )
    constants = {
        "current_device": 0,
        "device_count": 8,
        "current_stream": Stream(),
        "default_stream": Stream(),
        "stream": contextlib.nullcontext(),
        "get_device_properties": properties,
        "get_device_capability": (9, 0),
        "mem_get_info": (MEMORY_BYTES // 2, MEMORY_BYTES),
        "memory_stats": defaultdict(int),
        "set_device": None,
        "empty_cache": None,
        "reset_peak_memory_stats": None,
        "set_per_process_memory_fraction": None,
    }
    vars(torch.cuda).update({name: return_constant(value) for name, value in constants.items()})
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        CUDAGraph=CUDAGraph,
        graph=CUDAGraph.activate,
        synchronize=lambda device=None: Stream().synchronize(),
        is_current_stream_capturing=lambda: CUDAGraph.current is not None,
    )
    torch.cuda.nvtx.range = return_constant(contextlib.nullcontext())
    runtime.cudaSetDevice = return_constant((runtime.cudaError_t.cudaSuccess,))
