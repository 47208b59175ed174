PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
QUESTION := What is the capital of Vellmoor?
# uv knows where PyTorch's own builds are, and which of them suits the driver.
TORCH_BY_UV = $(BIN)/pip install uv && $(BIN)/uv pip install --python $(BIN)/python --reinstall-package torch $(TORCH)

# The tests start many processes. Unless Python may keep its bytecode, each compiles the same files again.
unexport PYTHONDONTWRITEBYTECODE

OLDEST := .venv-oldest
AT_THE_FLOORS = $(OLDEST)/bin/uv pip install --python $(OLDEST)/bin/python --resolution lowest-direct -e ".[test]"
# Other test files import libraries that only the newest environment has.
OLDEST_FILES = $$(grep -rl --include='test_*.py' mark.oldest tests | sort)
OLDEST_PYTEST = $(OLDEST)/bin/pytest -q -p no:cacheprovider -m oldest

.PHONY: install install-dev demo test pytest lint test-oldest

install: .venv/.looptrain

install-dev: .venv/.dev

demo: .venv/.looptrain
	$(BIN)/accelerate launch --config_file launch/gpu.yaml -m looptrain --config configs/demo.toml
	@echo; echo "$(QUESTION)"
	@printf 'Before: '; $(BIN)/looptrain chat runs/demo --prompt "$(QUESTION)" --max-new-tokens 40 --base
	@printf 'After:  '; $(BIN)/looptrain chat runs/demo --prompt "$(QUESTION)" --max-new-tokens 40

# `make test SLOW=1` adds the slow tests, such as those of real models, servers and the simulated GPUs.
test: .venv/.dev
	$(MAKE) -j 2 lint pytest

# A file's tests share their finished runs, so they stay on one worker. tests/conftest.py orders the files.
pytest: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 10 $(if $(SLOW),,-m "not slow")

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python tests/floors.py
	$(OLDEST_PYTEST) $(OLDEST_FILES)
	$(OLDEST_PYTEST) --simulate h100 tests/gpu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch comes first and by itself: on Linux, pip's default build brings gigabytes of CUDA.
.venv/.torch:
	$(PYTHON) -m venv .venv
	if nvidia-smi -L >/dev/null 2>&1; then $(TORCH_BY_UV) --torch-backend auto; \
	elif [ "$$(uname)" = Darwin ]; then $(BIN)/pip install $(TORCH); \
	else $(BIN)/pip install $(TORCH)+cpu || { $(TORCH_BY_UV) --torch-backend cpu; }; fi
	touch $@

.venv/.looptrain: .venv/.torch pyproject.toml
	$(BIN)/pip install -e ".[gguf,images]"
	touch $@

# pip would compile every installed file to bytecode, and the tests import few of them.
.venv/.dev: export PIP_COMPILE := false
.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install uv
	$(BIN)/uv pip install --python $(BIN)/python -e ".[dev]"
	touch $@ .venv/.looptrain

# Each dependency at its lower bound in pyproject.toml. PyPI's torch, the second choice, also runs on a CPU.
# TRL comes bare, since the tests read only its chat templates and it would raise the other versions.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install uv
	UV_HTTP_RETRIES=0 $(AT_THE_FLOORS) --torch-backend cpu || $(AT_THE_FLOORS)
	$(OLDEST)/bin/uv pip install --python $(OLDEST)/bin/python --no-deps trl==1.20.0
	touch $@
