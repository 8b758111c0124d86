PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIPELINE ?= pipelines/quickstart/pipeline.toml
PYTEST := $(BIN)/pytest
IN_PAIRS := $(PYTEST) -n 2 --dist worksteal
COMPILE := uv pip compile --quiet --python-version 3.11 --no-header --no-annotate
FOR_CPU := $(COMPILE) --python-platform x86_64-manylinux_2_34
FOR_CUDA := $(COMPILE) --universal --project envs
# FlashInfer compiles with nvcc, which few machines have, so workers go without it. `make setup` keeps it for `vllm serve`.
FOR_WORKERS := $(FOR_CUDA) --no-emit-package flashinfer-python --no-emit-package flashinfer-cubin
# Where there is a card, `make setup` installs vLLM too. `make setup LOCK=trl` leaves it out.
LOCK := $(if $(shell test "$$(uname -sm)" = "Linux x86_64" && nvidia-smi -L 2> /dev/null | grep ^GPU),setup-cuda,trl)
# The lock for a CPU is a constraints file, so that pip is free to take the build of torch that suits the machine.
PACKAGES_trl := --constraint envs/trl.lock --editable '.[trl,nf4,slurm,dev]'
PACKAGES_setup-cuda := --no-deps --requirement envs/setup-cuda.lock --editable .
EXTRAS := --extra nf4 --extra slurm --extra dev pyproject.toml

.PHONY: setup run test test-extended test-vllm test-verl test-deployed test-all test-slow test-gpu lint lock library-locks code-lock

setup: $(VENV)/installed-$(LOCK)

$(VENV)/installed-$(LOCK): pyproject.toml envs/$(LOCK).lock
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tuneproof needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --compile $(PACKAGES_$(LOCK))
	$(BIN)/python -m compileall -q src
	touch $@

run: setup
	$(BIN)/snakemake --cores all --config pipeline="$(PIPELINE)"

test: setup
	$(IN_PAIRS) -m 'not (extended or vllm or verl or deployed or slow or gpu)'

test-extended: setup
	$(IN_PAIRS) -m extended

# On the CPU, and then on the card where `make setup` has installed vLLM for one.
test-vllm: setup
	python=$$($(BIN)/python tests/vllm_on_cpu/environment.py) && \
		tests/vllm_on_cpu/run "$$python" -m pytest -n 2 --dist loadfile -m vllm tests/real_vllm
	$(if $(filter setup-cuda,$(LOCK)),tests/vllm_on_cpu/offline $(PYTEST) -m vllm -k cuda tests/real_vllm)

test-verl: setup
	$(PYTEST) -m 'verl and not slow'

test-deployed: setup
	$(PYTEST) -m 'deployed and not slow'

test-all: test test-extended test-vllm test-verl test-deployed

test-slow: setup
	$(IN_PAIRS) -m 'slow and not verl'
	$(PYTEST) -m 'slow and verl'

# DEVICE=cpu rehearses without a card. NETWORK=open runs Ray and vLLM even where `unshare` cannot hide the network.
test-gpu: setup
	TEST_GPU_DEVICE=$(DEVICE) TEST_GPU_NETWORK=$(NETWORK) $(PYTEST) -m gpu -rs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile
	$(BIN)/snakemake --lint

# Needs uv. torch's CUDA build pins its own libraries, so the locks for a CPU leave them out. vLLM asks for other
# versions from Python 3.12 on, so the CUDA locks have markers, of which only those that tell Pythons apart are kept.
lock:
	$(FOR_CPU) --extra trl $(EXTRAS) envs/trl.in --output-file envs/trl.lock > /dev/null
	$(FOR_CPU) envs/verl.in --output-file envs/verl.lock > /dev/null
	sed -i -E '/^(nvidia-|cuda-|triton)/d' envs/trl.lock envs/verl.lock
	for name in trl-cuda verl-cuda; do $(FOR_WORKERS) envs/$$name.in --output-file envs/$$name.lock > /dev/null || exit; done
	$(FOR_CUDA) --extra vllm $(EXTRAS) envs/trl-cuda.in --output-file envs/setup-cuda.lock > /dev/null
	sed -i -E "s/ ; (python_full_version \S+ '3\.1[123](\.\*)?')?.*/ ; \1/; s/ ; $$//" envs/*-cuda.lock

# Needs uv. The tests of docs/environments.md install each of these libraries over `make setup`'s packages, at their
# versions but for tomlkit's, which openenv's gradio holds back.
library-locks:
	for pin in openenv-0.10.0 verifiers-0.4.0 verifiers-0.3.1; do \
		grep -v ^tomlkit= envs/trl.lock > $(VENV)/constraints.txt; \
		echo $$pin | sed s/-/==/ | $(FOR_CPU) - -c $(VENV)/constraints.txt -o tests/libraries/$$pin.lock > /dev/null || exit; \
	done

# After any edit of code that a worker runs. SAME and CHANGED name modules or packages: see CONTRIBUTING.md.
code-lock: setup
	PYTHONPATH=tests $(BIN)/python -m golden.refresh --same $(SAME) --changed $(CHANGED)
