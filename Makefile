PYTHON ?= python3
BIN := .venv/bin
# Without cached bytecode, every process of the tests would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

# Most tests are too small to use a second thread, so two processes get one each. torch need not probe the compiler.
TESTING := OMP_NUM_THREADS=1 TORCHINDUCTOR_VEC_ISA_OK=1
PYTEST := $(BIN)/pytest
QUICK := tests/objective tests/data tests/rewards tests/evaluation tests/cli/test_recipe.py tests/envs/test_tools.py \
	$(addprefix tests/model/test_,$(addsuffix .py,prefix_tree lm_head scoring)) tests/engine/test_startup_check.py \
	$(addprefix tests/rollout/test_,$(addsuffix .py,data_order conversations)) tests/checkpoint/test_formats.py \
	$(addprefix tests/trainer/test_,$(addsuffix .py,trainer refusals own_loop)) \
	tests/compat/trl/test_beside_trl.py

.PHONY: demo test lint check quick-tests

demo: .venv/.installed
	$(BIN)/groupwise demo

test: .venv/.installed-dev
	$(TESTING) $(PYTEST) -q -n 2 --dist worksteal -m "not slow"

check: lint quick-tests

quick-tests: .venv/.installed-dev
	$(TESTING) $(PYTEST) -q -n 2 --dist worksteal -m "not slow and not real_model" $(QUICK)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

# uv installs several times faster. pip takes torch, because uv would miss a build that pip's settings point to.
.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt torch uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed
