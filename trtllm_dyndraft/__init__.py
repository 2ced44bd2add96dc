"""Speculative decoding that picks its draft length at every iteration.

The public names are those of `trtllm_dyndraft.llmapi`, and load on first use.
"""

from typing import TYPE_CHECKING, Any

from trtllm_dyndraft import llmapi

if TYPE_CHECKING:
    from trtllm_dyndraft.llmapi import *  # noqa: F403
else:
    __all__ = llmapi.__all__

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name in llmapi.__all__:
        return getattr(llmapi, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
