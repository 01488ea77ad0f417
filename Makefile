PYTHON ?= python3
BIN := .venv/bin
TESTS ?= not thorough and not exhaustive
# By file, since the tests of a file share their processes. With bytecode kept, since they start hundreds.
# Three workers keep two cores busy while one of them waits, as it mostly does for Slurm.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 3 --dist loadfile $(PYTEST_FLAGS)

.PHONY: demo test test-quick test-all test-image test-gpu lint benchmark

demo: .venv/.installed
	$(BIN)/python launch.py

test: .venv/.installed
	$(PYTEST) -m "$(TESTS)"

test-quick:
	$(MAKE) test TESTS="not slow and not thorough and not exhaustive and not network"

test-all: .image/.installed
	$(MAKE) test TESTS=

test-image: .image/.installed
	$(MAKE) test TESTS=image

test-gpu: .venv/.installed
	$(BIN)/pip install --quiet --no-deps liger-kernel  # for TRL's side of the benchmark
	$(BIN)/python -m benchmarks.gpu_report

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.installed
	$(BIN)/python -m benchmarks.against_stock
	$(BIN)/python -m benchmarks.against_trl

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) scripts/make_venv.py .venv
	touch $@

.image/.installed: requirements.txt docker/install.py scripts/imitate_image.py
	$(PYTHON) scripts/imitate_image.py .image
	touch $@
