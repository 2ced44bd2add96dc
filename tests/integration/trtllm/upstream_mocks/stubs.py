"""Inert replacements for the modules that cannot be imported without a GPU or a build."""

import importlib
import linecache
import os
import sys
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

STUBBED_PACKAGES = {
    "flashinfer",
    "mpi4py",
    "pynvml",
    "tensorrt_llm._torch.custom_ops.cute_dsl_custom_ops",
    "tensorrt_llm._torch.cute_dsl_kernels",
    "tensorrt_llm.bindings",
    "tensorrt_llm.deep_gemm",
    "tensorrt_llm.serve.cluster_storage",
    "transformers.tokenization_mistral_common",
}
"""Stubbed even if installed. `MissingModuleFinder` adds the packages that are not installed."""


class StubType(type):
    """A class whose every public attribute is another such class."""

    def __getattr__(cls, name):
        if name in ("__members__", "_field_names"):
            return {}
        if name.startswith("_"):
            raise AttributeError(name)
        attributes = vars(cls).get("_attributes")
        if attributes is None:
            raise AttributeError(name)
        return attributes.setdefault(name, create_stub(name, cls.__module__, cls.__qualname__))

    def __call__(cls, *args, **kwargs):
        is_decorating = len(args) == 1 and isinstance(args[0], FunctionType) and not kwargs
        return (
            args[0]
            if is_decorating and "_attributes" in vars(cls)
            else super().__call__(*args, **kwargs)
        )

    def __getitem__(cls, key):
        return cls

    def __int__(cls):
        return 0

    def __iter__(cls):
        return iter(())


class Stub(metaclass=StubType):
    """An instance keeps its keyword arguments as attributes, and its methods do nothing."""

    def __init__(self, *args, **kwargs):
        vars(self).update(kwargs)

    def __getattr__(self, name):
        if name.startswith(("_", "py_")):
            raise AttributeError(name)
        return Stub()

    def __call__(self, *args, **kwargs):
        return args[0] if args and isinstance(args[0], FunctionType) else Stub()

    def __bool__(self):
        return False

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return handler(Any)


def create_stub(name, module_name, outer_name=None):
    qualified_name = f"{outer_name}.{name}" if outer_name else name
    namespace = {"__module__": module_name, "__qualname__": qualified_name, "_attributes": {}}
    return StubType(name, (Stub,), namespace)


class StubModule(ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, create_stub(name, self.__name__))
        return getattr(self, name)


class StubFinder:
    def find_spec(self, name, path=None, target=None):
        if package := sys.modules.get("tensorrt_llm"):  # define_module() ran before it existed.
            package.bindings = sys.modules["tensorrt_llm.bindings"]
        if any(f"{name}.".startswith(f"{package}.") for package in STUBBED_PACKAGES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


class MissingModuleFinder(StubFinder):
    """Stubs a module that no other finder has found, if TensorRT-LLM imports it unconditionally."""

    def find_spec(self, name, path=None, target=None):
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        is_upstream = frame.f_code.co_filename.startswith(os.environ["TRTLLM_SOURCE"])
        if is_upstream and line.startswith(("from ", "import ")):
            STUBBED_PACKAGES.add(name)
        return super().find_spec(name)


def install_finder():
    # transformers must see which optional packages are really installed.
    importlib.import_module("transformers.modeling_utils")
    importlib.import_module("transformers.processing_utils")
    sys.meta_path = [StubFinder(), *sys.meta_path, MissingModuleFinder()]


def define_module(name, **attributes):
    """Create the stub module `name` with these attributes, without importing its real parents."""
    parent_name, _, child_name = name.rpartition(".")
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(StubFinder().find_spec(name))
        if StubFinder().find_spec(parent_name):
            define_module(parent_name, **{child_name: sys.modules[name]})
    vars(sys.modules[name]).update(attributes)
    return sys.modules[name]
