# Every target sets up .venv by itself. PYTHON and TORCH choose what goes into it.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-all test-gpu-code lint

demo: $(VENV)/.tutorials
	$(BIN)/python tutorials/train_gpt.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup --tier quick $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup --tier slow -m "not gpu_code" $(ARGS)

test-all: test test-slow

# Runs the GPU's kernels under Triton's interpreter, and compiles them for NVIDIA and AMD. It needs no GPU.
test-gpu-code: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m gpu_code test/kernels $(ARGS)
	TRITON_INTERPRET=1 LOWBIT_BACKEND=triton $(BIN)/python -m pytest -q -n auto --maxprocesses 4 -k "not avx2" $(ARGS) \
	    test/kernels/test_triton_products.py test/kernels/test_few_rows.py test/kernels/test_cross_entropy.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy lowbit

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)"
	touch $@

$(VENV)/.tutorials $(VENV)/.dev: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

.PHONY: benchmarks
benchmarks: $(VENV)/.dev
	for each in $$(grep -l '^if __name__' benchmarks/*/*.py | grep -v -e census -e tables -e in_gguf) benchmarks/plots.py; \
	    do $(BIN)/python -m $$(echo $${each%.py} | tr / .) || exit; done
