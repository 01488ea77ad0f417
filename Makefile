PYTHON ?= python3
BIN := .venv/bin
TESTS ?= not thorough and not exhaustive and not softgpu
# By file, since the tests of a file share their processes. With bytecode kept, since they start hundreds.
# Three workers keep two cores busy while one of them waits, as it mostly does for Slurm.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 3 --dist loadfile $(PYTEST_FLAGS)
CARDS := mi300x mi355x
GPU_TESTS ?= gpu and not exhaustive and (not one_card or one_card(name='$*'))

.PHONY: demo test test-quick test-all test-image test-gpu softgpu test-softgpu $(CARDS:%=test-%) test-jobs lint benchmark

demo: .venv/.installed
	$(BIN)/python launch.py

test: .venv/.installed
	$(PYTEST) -m "$(TESTS)"

test-quick:
	$(MAKE) test TESTS="not slow and not thorough and not exhaustive and not softgpu and not network"

test-all: .image/.installed .softgpu/.installed
	$(MAKE) test TESTS=
	$(MAKE) --jobs=2 --output-sync $(CARDS:%=test-%) GPU_TESTS=gpu

test-image: .image/.installed
	$(MAKE) test TESTS=image

test-gpu: .venv/.installed
	$(BIN)/pip install --quiet --no-deps liger-kernel  # for TRL's side of the benchmark
	$(BIN)/python -m benchmarks.gpu_report

softgpu: .softgpu/.installed

# Each card's `gpu` tests run in a process that has that card. The whole jobs choose their own.
test-softgpu: softgpu
	$(MAKE) --jobs=3 --keep-going --output-sync $(CARDS:%=test-%) test-jobs

$(CARDS:%=test-%): test-%: softgpu
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.support.softgpu --card $* --gpus 2 \
		$(BIN)/python -m pytest -m "$(GPU_TESTS)" $(PYTEST_FLAGS)

test-jobs: softgpu
	$(PYTEST) -n 0 -m "softgpu and not exhaustive"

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

.softgpu/.installed: .venv/.installed tests/support/softgpu/build.py $(wildcard tests/support/softgpu/csrc/*)
	$(BIN)/python -m tests.support.softgpu.build
	touch $@

.image/.installed: requirements.txt docker/install.py scripts/imitate_image.py
	$(PYTHON) scripts/imitate_image.py .image
	touch $@
