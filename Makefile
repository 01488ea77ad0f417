PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint benchmark

demo: .venv/.installed
	$(BIN)/python launch.py

test: .venv/.installed
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

test-quick: .venv/.installed
	$(BIN)/python -m pytest -m "not slow and not network" $(PYTEST_FLAGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed
	$(BIN)/python -m benchmarks.against_stock

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) scripts/make_venv.py .venv
	touch $@
