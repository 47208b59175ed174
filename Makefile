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
# The slowest come first. Each dependency is used by at least one.
CORE_TESTS := tests/runtime/test_processes.py tests/test_loop.py tests/model/test_lora.py \
	tests/doctor/test_command.py::test_this_machine_passes_without_a_network_and_nothing_is_left_behind \
	tests/kernels/test_compilation.py::test_one_process tests/model/test_stored_quantized.py tests/runtime/test_torch_settings.py \
	tests/model/test_fast_paths.py tests/kernels/test_attention.py tests/test_compat.py tests/test_optional.py \
	tests/model/test_multimodal.py tests/kernels/test_recurrence.py \
	tests/storage/test_locks.py tests/config tests/data/read/test_files.py tests/data/formats/test_formats.py \
	tests/data/test_prepare.py tests/export/test_merged.py tests/export/test_push.py \
	tests/export/test_programs.py tests/model/test_policy.py \
	tests/methods/test_exact.py::test_one_rank tests/methods/test_exact.py::test_other_models_out_of_memory \
	tests/inference tests/commands/test_inspect.py tests/checkpoint/test_released_formats.py \
	tests/commands/test_predict.py::test_text_stays_text_in_a_spreadsheet_and_types_stay_in_parquet \
	tests/commands/test_eval.py::test_base_and_tuned_are_the_runs_first_and_last_evaluation \
	tests/checkpoint/test_resume.py::test_a_resume_is_bit_identical \
	tests/checkpoint/test_resume.py::test_every_optimizer_resumes_exactly \
	tests/reporting/test_trackers.py::test_one_setting_keeps_all_data_text_out \
	tests/reporting/test_trackers.py::test_tensorboard_and_mlflow_each_continue_one_run

CARD_TESTS := tests/gpu tests/simulated_gpu tests/test_recipes.py
CORE_CARD_TESTS := tests/simulated_gpu tests/gpu/test_operators.py tests/gpu/test_sampler.py \
	tests/gpu/test_runs.py::test_the_cards_own_precision_and_kernel

.PHONY: install demo test test-simulated test-h100 test-t4 test-slow test-oldest lint

install: .venv/.looptrain

demo: .venv/.looptrain
	$(BIN)/accelerate launch --config_file launch/gpu.yaml -m looptrain --config configs/demo.toml
	@echo; echo "$(QUESTION)"
	@printf 'Before: '; $(BIN)/looptrain chat runs/demo --prompt "$(QUESTION)" --max-new-tokens 40 --base
	@printf 'After:  '; $(BIN)/looptrain chat runs/demo --prompt "$(QUESTION)" --max-new-tokens 40

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"
	$(MAKE) test-simulated MARKS="not slow"

# A simulated card changes its process for good, so each has its own, on one core.
test-simulated: .venv/.dev
	$(MAKE) -j 2 -k test-h100 test-t4

test-h100 test-t4: test-%: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -o cache_dir=.pytest_cache/$* --simulate $* -m "$(MARKS)" $(CARD_TESTS)

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 -m slow
	$(MAKE) test-simulated MARKS=slow

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python tests/floors.py
	$(OLDEST)/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(CORE_TESTS)
	$(OLDEST)/bin/pytest -q --simulate h100 $(CORE_CARD_TESTS)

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
	$(BIN)/pip install -e ".[gguf]"
	touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/.looptrain

# Each dependency at its lower bound in pyproject.toml. PyPI's torch, the second choice, also runs on a CPU.
# TRL comes bare, since the tests read only its chat templates and it would raise the other versions.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install uv
	UV_HTTP_RETRIES=0 $(AT_THE_FLOORS) --torch-backend cpu || $(AT_THE_FLOORS)
	$(OLDEST)/bin/pip install --no-deps trl==1.20.0
	touch $@
