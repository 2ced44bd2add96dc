"""Imports the TensorRT-LLM Python in `TRTLLM_SOURCE` on a CPU.

Only what is compiled or needs a GPU is mocked: the C++ bindings, CUDA, MPI, FlashInfer and the
model's layers.
"""

import os
import sys
import warnings

os.environ |= {
    "TRTLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "TRT_LLM_NO_LIB_INIT": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
sys.path.insert(0, os.environ["TRTLLM_SOURCE"])
warnings.simplefilter("ignore")

from tests.integration.trtllm.upstream_mocks import cuda, stubs  # noqa: E402

stubs.install_finder()
cuda.install_mocks()

from tests.integration.trtllm.upstream_mocks import bindings, libraries  # noqa: E402

bindings.install_mocks()
libraries.install_mocks()

from tests.integration.trtllm.upstream_mocks import model  # noqa: E402

model.install_mocks()
