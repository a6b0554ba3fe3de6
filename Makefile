.DEFAULT_GOAL := help
.PHONY: help doctor test test-slow test-install crosscheck parity fuzz planted mutants bench demo figures lint kernels

# The newest CUDA that the driver supports picks the GPU extra. Without a driver there is none.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9]*\).*/\1/p')
GPU := $(shell echo $(CUDA) | awk '$$1 >= 13 { print "cuda13" } $$1 == 12 { print "cuda12" }')

ifndef PYTHON
VENV := .venv-$(or $(GPU),cpu)
PYTHON := $(VENV)/bin/python
doctor test test-slow test-install parity fuzz planted mutants bench demo figures lint: $(VENV)/installed
# Two NVRTCs get an environment of their own, so that CuPy never finds the wrong one.
kernels: PYTHON := .venv-compilers/bin/python
kernels: .venv-compilers/installed
# So does PyTorch, so that everything else is known to work without it.
crosscheck: PYTHON := .venv-crosscheck/bin/python
crosscheck: .venv-crosscheck/installed
endif

help:  ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s%s\n", $$1, $$2 }' Makefile
	@echo
	@echo 'ARGS="..." is passed on. Each target sets up the virtual environment it needs;'
	@echo 'PYTHON=python3 uses that interpreter instead and installs nothing in it.'

doctor:  ## Say what is missing on this machine, and how to mend it
	$(PYTHON) -m gradgate doctor $(ARGS)

# The tests share the cores as processes, each with one thread.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(PYTHON) -m pytest -n auto --maxprocesses 8

test:  ## Run the tests, but for the slow ones
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow:  ## Run the slow tests
	$(PYTEST) -m slow $(ARGS)

test-install: $(if $(shell PYENV_VERSION=3.14 python3.14 --version 2>/dev/null),,.venv-python3.14/installed)
test-install:  ## Install the last commit as a wheel and from git, on Python 3.11, 3.12 and 3.14, and run it
	PATH="$(CURDIR)/.venv-python3.14/only:$$PATH" $(PYTEST) tests/install $(ARGS)

crosscheck: $(if $(shell command -v llama-debug),,.venv-llama/installed)
crosscheck: $(if $(shell command -v ollama),,.venv-ollama/installed)
crosscheck:  ## Compare with transformers, peft, bitsandbytes, rwkv, lm-eval, llama.cpp and Ollama on the CPU
	PATH="$$PATH:$(CURDIR)/.venv-llama/bin:$(CURDIR)/.venv-ollama/bin" \
		$(PYTHON) -m pytest tests/crosscheck $(ARGS)

parity:  ## Check the kernels' gradients against the oracle
	$(PYTHON) -m gradgate parity $(ARGS)

fuzz:  ## The same on random cases, for five minutes
	$(PYTHON) -m gradgate fuzz $(ARGS)

planted:  ## Plant bugs in the kernels, and show that the check catches each
	$(PYTHON) -m gradgate parity --planted $(ARGS)

mutants:  ## The same for a few generated bugs; ARGS="--mutants N" for more
	$(PYTHON) -m gradgate parity --mutants 12 $(ARGS)

bench:  ## Pass the check, then measure speed and memory
	$(PYTHON) -m gradgate bench $(ARGS)

demo: RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo:  ## Train a tiny model on text that ships with Python, then sample from it
	$(PYTHON) -m gradgate train --out $(RUN) $(ARGS)
	$(PYTHON) -m gradgate generate --model $(RUN) --prompt "The value of"

figures:  ## On a GPU, record the reports and rewrite the docs' tables from them
	mkdir -p runs
	$(PYTHON) -m gradgate parity --backend cuda --json runs/parity.json
	$(PYTHON) -m gradgate parity --backend emulated --json runs/parity-emulated.json
	$(PYTHON) -m gradgate parity --backend cuda --planted --json runs/planted.json
	for name in parity parity-emulated planted; do \
		$(PYTHON) -m scripts.record_figure runs/$$name.json docs/figures/$$name.json || exit; done
	$(PYTHON) -m gradgate fuzz --backend cuda --cases 1000 --seed 0 --json docs/figures/fuzz.json
	$(PYTHON) -m gradgate fuzz --backend emulated --cases 5000 --seed 0 --json docs/figures/fuzz-emulated.json
	$(PYTHON) -m gradgate bench --profile --peers --json docs/figures/bench.json $(ARGS)
	GRADGATE_PORTABLE=1 $(PYTHON) -m gradgate bench --json docs/figures/bench-portable.json
	$(PYTHON) -m scripts.scaling docs/figures/ranks.json
	$(PYTHON) -m scripts.doc_tables
	$(PYTHON) -m scripts.failing_page runs/report.html
	chromium --headless --hide-scrollbars --window-size=1100,850 --screenshot=docs/figures/report.png runs/report.html

lint:  ## Check style, formatting, types and the direction of imports
	$(PYTHON) -m ruff check $(ARGS)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

kernels:  ## Compile every kernel with NVRTC 12 and 13 for each architecture; needs no GPU
	$(PYTHON) -m scripts.compile_kernels $(ARGS)

.venv-llama/installed: PACKAGE := llama.cpp
.venv-ollama/installed: PACKAGE := ollama
.venv-llama/installed .venv-ollama/installed:
	@command -v micromamba >/dev/null || { echo >&2 'The cross-checks need $(PACKAGE): put its' \
		'programs on PATH, or micromamba, which then installs them.'; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge '$(PACKAGE)=*=cpu*'
	@touch $@

# Its folder `only` holds that one command, so that no other program on PATH is hidden.
.venv-python3.14/installed:
	@command -v micromamba >/dev/null || { echo >&2 'The install tests need python3.14 on PATH,' \
		'or micromamba, which then installs it.'; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge python=3.14
	mkdir -p $(@D)/only && ln -sf ../bin/python3.14 $(@D)/only
	@touch $@

.venv-cpu/installed: EXTRAS := dev
.venv-cuda12/installed: EXTRAS := dev,cuda12
.venv-cuda13/installed: EXTRAS := dev,cuda13
.venv-compilers/installed: EXTRAS := compilers
.venv-crosscheck/installed: EXTRAS := crosscheck
.venv-%/installed: pyproject.toml
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$(EXTRAS)]'
	@touch $@
