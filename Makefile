PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIPELINE ?= pipelines/quickstart/pipeline.toml
PYTEST := $(BIN)/pytest
IN_PAIRS := $(PYTEST) -n 2 --dist worksteal
COMPILE := uv pip compile --quiet --python-version 3.11 --python-platform x86_64-manylinux_2_34 --no-header --no-annotate

.PHONY: setup run test test-extended test-verl test-deployed test-all test-slow test-gpu lint lock code-lock

setup: $(VENV)/installed

# The lock is a constraints file, so that pip is free to take the build of torch that suits the machine.
$(VENV)/installed: pyproject.toml envs/trl.lock
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tuneproof needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --compile --constraint envs/trl.lock --editable '.[trl,slurm,dev]'
	touch $@

run: setup
	$(BIN)/snakemake --cores all --config pipeline="$(PIPELINE)"

test: setup
	$(IN_PAIRS) -m 'not (extended or verl or deployed or slow or gpu)'

test-extended: setup
	$(IN_PAIRS) -m extended

test-verl: setup
	$(PYTEST) -m 'verl and not slow'

test-deployed: setup
	$(PYTEST) -m 'deployed and not slow'

test-all: test test-extended test-verl test-deployed

test-slow: setup
	$(IN_PAIRS) -m 'slow and not verl'
	$(PYTEST) -m 'slow and verl'

test-gpu: setup
	$(PYTEST) -m gpu -rs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile src/tuneproof/workflow
	$(BIN)/snakemake --lint

# Needs uv. torch's CUDA build pins its own libraries, so the locks for a CPU leave them out.
lock:
	$(COMPILE) --extra trl --extra slurm --extra dev pyproject.toml envs/trl.in --output-file envs/trl.lock > /dev/null
	for name in verl trl-cuda verl-cuda; do $(COMPILE) envs/$$name.in --output-file envs/$$name.lock > /dev/null || exit; done
	sed -i -E '/^(nvidia-|cuda-|triton)/d' envs/trl.lock envs/verl.lock

# After any edit of code that a worker runs. CHANGED names the modules that now compute something else.
code-lock: setup
	PYTHONPATH=tests $(BIN)/python -m golden.refresh $(CHANGED)
