# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)

.PHONY: demo test lint fuzz clean

demo: .venv/demo
	$(BIN)/treadle run examples/matmul.py

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/dev
	$(BIN)/python -m treadle.fuzz

clean:
	rm -rf .venv build dist src/*.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable $(if $(GPU),'.[cuda]' torch,.)
	touch $@

# The kernel libraries go in without their requirements, one of which is Triton.
.venv/dev: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps liger-kernel==0.8.7 fla-core==0.6.2
	touch $@
