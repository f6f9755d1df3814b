PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
export PATH := $(CURDIR)/$(BIN):$(PATH)
# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint browser examples expected docs bench frameworks clusters

demo: .venv/installed
	rm -rf build/demo && mkdir -p build/demo
	cd build/demo && OMP_NUM_THREADS=1 ranktrace record -o run -- \
		torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 ../../traces/padded-gather/job.py
	@# The job has a fault, so `check` is meant to exit with 1.
	$(BIN)/ranktrace check build/demo/run; test $$? -eq 1

test: lint browser
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The report's tests drive Chromium. Only root can install it; without it they are skipped.
browser:
	@if ! command -v chromium >/dev/null && command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium >/dev/null; fi

examples: .venv/installed-dev
	$(BIN)/python -m traces.record

expected: .venv/installed-dev
	$(BIN)/python -m traces.record --text-only

docs: .venv/installed-dev
	$(BIN)/python -m docs.generate

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks

frameworks: .venv/installed-dev
	$(BIN)/python -m tests.frameworks

clusters: .venv/installed-dev
	$(BIN)/python -m tests.clusters

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.16.0
	$(PIP) -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(PIP) -r requirements-dev.txt
	touch $@
