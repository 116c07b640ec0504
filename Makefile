PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-slow test-gpu check-gpu benchmark docs

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/embryo-dist demo --out demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	$(BIN)/pytest -m gpu

check-gpu: install
	$(BIN)/python -m benchmarks.check_gpu

benchmark: install
	$(BIN)/python -m benchmarks.train

docs: install
	$(BIN)/python docs/reference.py
