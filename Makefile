PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu chromium

# The demo's training run is meant to fail: exit 3 says that finitely found the fault.
demo: .venv/.product
	$(BIN)/finitely run examples/speaker_id.py; test $$? -eq 3

test: .venv/.development chromium
	$(BIN)/pytest -n 2 --dist worksteal -q
	$(BIN)/pytest -n 2 --dist worksteal -q tests/paddle

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Most of the tests' time goes to compiling kernels, so they share the GPU among several processes.
gpu: .venv/.development
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -m gpu -n auto --maxprocesses 12 -q
	mkdir -p build
	$(BIN)/python -m benchmarks.gpu > build/gpu.md
	cat build/gpu.md

# The tests open the HTML report in a real browser.
chromium:
	@command -v chromium > /dev/null || if [ "$$(id -u)" = 0 ] && command -v apt-get > /dev/null; \
	then apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --no-install-recommends chromium fonts-dejavu-core > /dev/null; \
	else echo "The tests need chromium on the PATH. On Debian: sudo apt-get install chromium"; \
		exit 1; fi

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable .
	touch $@

.venv/.development: .venv/.product requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt
	touch $@
