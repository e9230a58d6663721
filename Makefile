# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-floors lint bench

demo: .venv/has-demo
	$(BIN)/python -m benchmarks.demo

test: .venv/has-test build/floors build/serving-floors
	$(BIN)/python -m pytest -n 2 --dist loadfile

# The tests that lean most on the dependencies, with their lowest versions in front.
test-floors: .venv/has-test build/floors
	PYTHONPATH=$(CURDIR)/build/floors $(BIN)/python -m pytest -n 2 --dist loadfile tests/graph \
		tests/bundle tests/pipeline/test_bodies.py tests/cli/test_commands.py tests/kernels/test_paired.py

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

build/floors: pyproject.toml
build/serving-floors: serving/pyproject.toml
build/floors build/serving-floors: | .venv/has-test
	$(BIN)/python -m tests.floors $^ $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
