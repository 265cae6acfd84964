# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)

STACK := vllm==0.36.0 sglang==1.0.1

# Debian's packages for the tests of AMD code objects, and where the last one puts the device library.
AMD_TOOLS := llvm-22 lld-22 libamd-comgr2 rocm-device-libs
export HIP_DEVICE_LIB_PATH ?= $(wildcard /usr/lib/*/amdgcn/bitcode)

.PHONY: demo test lint stack bench bench_sm120 fuzz replay amd_tools clean

demo: .venv/demo
	$(BIN)/treadle run examples/matmul.py

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Whether treadle has all that the sources of vLLM and SGLang name of Triton. Only their Python files are unpacked.
stack: .venv/dev build/stack
	$(BIN)/treadle run benchmarks/stack/names.py build/stack/vllm build/stack/sglang

build/stack: Makefile | $(BIN)/pip
	rm -rf $@ $@.new
	$(BIN)/pip download --quiet --no-deps --only-binary=:all: --platform manylinux_2_28_x86_64 \
		--platform manylinux_2_34_x86_64 --python-version 3.11 --dest $@.new $(STACK)
	unzip -q '$@.new/*.whl' '*.py' -d $@.new
	rm $@.new/*.whl
	mv $@.new $@

# On a GPU: times the yardstick under treadle and the installed Triton, and prints each case's share of its limit.
# SERVING, the folder of the serving set, adds that, and HELD_OUT=yes adds the held-out kernels. Their sources are
# fetched unless their folders exist. BENCH_PYTHON may be any Python with torch, Triton and treadle's requirements.
BENCH_PYTHON ?= $(BIN)/python
BENCH_RESULTS ?= build/bench
SERVING_SOURCES ?= build/serving-sources
HELD_OUT_SOURCES ?= build/held-out-sources
JOBS ?= $(shell nproc)

# $(call measure,SUITE,COMMAND,OPTIONS). A case that fails is left for the report to name.
define measure
mkdir -p $(BENCH_RESULTS)/$1
-$(BENCH_PYTHON) $2 $(BENCH_RESULTS)/$1/triton.json $3
-PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(BENCH_PYTHON) -m treadle run $2 $(BENCH_RESULTS)/$1/treadle.json $3
endef

BENCH_ENVIRONMENT := $(if $(filter $(BIN)/python,$(BENCH_PYTHON)),.venv/demo)

bench: $(BENCH_ENVIRONMENT) $(if $(SERVING),$(SERVING_SOURCES)) $(if $(HELD_OUT),$(HELD_OUT_SOURCES))
	$(if $(GPU),,$(error make bench needs an NVIDIA GPU; benchmarks/report.py prints the saved results))
	rm -rf $(addprefix $(BENCH_RESULTS)/,yardstick serving held-out)
	$(call measure,yardstick,benchmarks/yardstick/measure.py)
	$(if $(SERVING),$(call measure,serving,$(SERVING)/measure.py $(SERVING_SOURCES),--jobs $(JOBS)))
	$(if $(HELD_OUT),$(call measure,held-out,benchmarks/held_out/measure_held_out.py $(HELD_OUT_SOURCES),--jobs $(JOBS)))
	$(BENCH_PYTHON) benchmarks/report.py $(BENCH_RESULTS)

# On an H100: the schedule that sm120 gets, beside the same dots with no producer, no TMA and a plain grid.
ON_SM120 = TREADLE_TARGET=sm120 PYTHONPATH=src $(BENCH_PYTHON) -m treadle run benchmarks/yardstick/measure.py
bench_sm120: $(BENCH_ENVIRONMENT)
	mkdir -p $(BENCH_RESULTS)/sm120
	-$(ON_SM120) $(BENCH_RESULTS)/sm120/roles.json
	-TREADLE_WITHOUT=roles,tma,persistent $(ON_SM120) $(BENCH_RESULTS)/sm120/plain.json
	$(BENCH_PYTHON) benchmarks/yardstick/compare.py $(addprefix $(BENCH_RESULTS)/sm120/,roles.json plain.json)

$(SERVING_SOURCES): | $(BENCH_ENVIRONMENT)
	$(BENCH_PYTHON) $(SERVING)/fetch $@.new
	mv $@.new $@

$(HELD_OUT_SOURCES): | $(BENCH_ENVIRONMENT)
	$(BENCH_PYTHON) benchmarks/held_out/fetch.py $@.new
	mv $@.new $@

fuzz: .venv/dev
	$(BIN)/python -m treadle.fuzz

amd_tools:
	dpkg --status $(AMD_TOOLS) >/dev/null 2>&1 || (apt-get update -qq && apt-get install -qq --no-install-recommends $(AMD_TOOLS))

# Compares this checkout's assembly with that of the commit BASE.
BASE ?= HEAD
replay: .venv/dev
	$(BIN)/python benchmarks/replay/replay.py $(BASE)

clean:
	rm -rf .venv build dist src/*.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable $(if $(GPU),'.[cuda]' torch,.)
	touch $@

# The kernel libraries go in without their requirements, one of which is Triton. That gets a folder of its own, off the
# path, for the tests that run it beside treadle.
.venv/dev: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps liger-kernel==0.8.7 fla-core==0.6.2
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/beside "triton==3.9.0; sys_platform == 'linux'"
	touch $@
