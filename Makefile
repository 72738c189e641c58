PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

# The demo's training run is meant to fail: exit 3 says that finitely found the fault.
demo: .venv/.product
	$(BIN)/finitely run examples/speaker_id.py; test $$? -eq 3

test: .venv/.development
	$(BIN)/pytest -n 2 -q

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

.venv/.development: .venv/.product requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
