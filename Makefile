PYTHON ?= python3
# The tests run in so many processes.
JOBS ?= 2
BIN := .venv/bin

.PHONY: demo test lint peers

demo: .venv/installed
	$(BIN)/python train.py
	$(BIN)/python evaluate.py beam.B=5 beam.alpha=0.7
	$(BIN)/python evaluate.py -m sweep=beam analysis=true

# The tests start many processes, so bytecode is cached, and torch's idle threads sleep instead of spinning.
test: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The libraries that the benchmarks compare against, where they have no build for this project's Python.
peers: $(patsubst benchmarks/peers/%.txt,build/peers/%/installed,$(wildcard benchmarks/peers/*.txt))

build/peers/%/installed: benchmarks/peers/%.txt
	python=$$(.ci/find-python 3.12) && "$$python" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("widebeam needs Python 3.15 or later")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
