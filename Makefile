PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint benchmark gpu

demo: .venv/.package
	$(BIN)/chaoscast demo

test: .venv/.test
	$(BIN)/python -m compileall -q src  # tests start many processes, which may not write bytecode
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.peers
	$(BIN)/python benchmarks/speed.py

CUDA ?= 12
gpu: .venv/.test .venv/.peers
	$(BIN)/python -m pip install --quiet --editable ".[cuda$(CUDA)]" "jax[cuda$(CUDA)]" cupy-xarray
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python benchmarks/gpu.py

.venv/.package: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# The dependency groups of pyproject.toml.
.venv/.test .venv/.lint .venv/.peers: .venv/.%: .venv/.package
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
