# Every target creates its virtual environment first, if it has to.
PYTHON ?= python3
OLDEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile

# A selection that exercises every dependency.
OLDEST_TESTS := $(addprefix tests/unittest/, config cli models \
	bench/test_confidence.py bench/test_datasets.py bench/test_result_files.py \
	distill/test_format_v1.py ops/test_gemm.py ops/test_kv_cache.py ops/test_sampling.py \
	serve/test_connection_limits.py serve/test_protocol.py serve/test_tools.py) \
	tests/integration/test_serve.py

# Without a GPU, prefer torch's CPU build, which is 5 GB smaller. If its index cannot be reached,
# installing the package brings the default build.
CPU_TORCH := torch --index-url https://download.pytorch.org/whl/cpu --retries 1 --timeout 15

.PHONY: demo test test-oldest test-upstream lint format install

demo: .venv/.ready
	$(BIN)/python examples/demo.py

test: .venv/.ready
	$(BIN)/python -m pytest $(PARALLEL) $(ARGS)

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/python -m pytest $(PARALLEL) $(or $(ARGS),$(OLDEST_TESTS))

# TRTLLM_SOURCE is a checkout of TensorRT-LLM. It needs no build and no GPU.
test-upstream: .venv-oldest/.ready
	test -f "$(TRTLLM_SOURCE)/tensorrt_llm/version.py" || { echo "Set TRTLLM_SOURCE=DIR"; exit 2; }
	.venv-oldest/bin/pip install -q -c .venv-oldest/constraints.txt -r tests/integration/trtllm/requirements.txt
	TRTLLM_SOURCE="$(abspath $(TRTLLM_SOURCE))" .venv-oldest/bin/python -m pytest tests/integration/trtllm $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.ready
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: .venv/.ready

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	nvidia-smi -L >/dev/null 2>&1 || $(BIN)/pip install -q $(CPU_TORCH) 2>/dev/null || true
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# Python 3.12, with each dependency pinned to its lower bound in pyproject.toml.
.venv-oldest/.ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv .venv-oldest
	sed -nE 's/^ *"([a-z0-9-]+)>=([0-9.]+)[";].*/\1==\2/p' $< > .venv-oldest/constraints.txt
	nvidia-smi -L >/dev/null 2>&1 \
		|| .venv-oldest/bin/pip install -q -c .venv-oldest/constraints.txt $(CPU_TORCH) 2>/dev/null \
		|| true
	.venv-oldest/bin/pip install -q --no-compile -c .venv-oldest/constraints.txt -e '.[test]'
	touch $@
