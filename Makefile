PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint

demo: .venv/has-accel
	$(BIN)/python examples/demo.py $(ARGS)

test: lint
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/has-accel: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) $(TORCH) --editable .
	touch $@

.venv/has-tools: .venv/has-accel
	$(BIN)/python $(INSTALL) $(TORCH) --editable ".[test,lint]"
	touch $@
