PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test slow-test cuda-test lint benchmark cuda-benchmark figures

run: .venv/installed
	$(BIN)/python train.py algo=qsigma n=4

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup

slow-test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

cuda-test: .venv/installed
	$(BIN)/python -c "import torch; torch.zeros(1, device='cuda')"
	$(BIN)/pytest -n 4 -m cuda

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/installed
	$(BIN)/pip install --quiet --group benchmark
	$(BIN)/python -m benchmarks.speed

cuda-benchmark: .venv/installed
	$(BIN)/python -m benchmarks.devices cuda

figures: .venv/installed
	$(BIN)/python -m benchmarks.book_figures
	$(BIN)/python -m benchmarks.continuing_figures

# Dependency groups need pip 25.1.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable . --group dev
	touch $@
