ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
PORT ?= 8000
NPM_PACKAGES := examples/browser/node_modules/.package-lock.json

.PHONY: demo finetune browser browser-packages bench pytorch runtimes test quick lint generate

demo: .venv/installed
	$(BIN)/python examples/digits.py

finetune: .venv/installed
	$(BIN)/python examples/finetune.py

browser: .venv/installed browser-packages
	$(BIN)/python examples/browser/build.py build/browser
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory build/browser $(PORT)

browser-packages: $(NPM_PACKAGES)

# ONLY=lstm measures the workloads with that word in their name.
bench: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[bench]"
	$(BIN)/python -m compileall -q builder verify
	$(BIN)/python benchmarks/steps/speed.py $(ONLY)
ifndef ONLY
	for script in steps/branches steps/fresh vmap building; do $(BIN)/python benchmarks/$$script.py || exit; done
endif

pytorch: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0 onnxscript

# Without dependencies, which leaves out OpenVINO's telemetry. Both need only NumPy.
runtimes: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps openvino==2026.5.1 tract==0.23.9

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8

# Collecting tests/parity would import PyTorch.
quick: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m "not slow" --ignore tests/parity

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

generate: .venv/installed
	for script in scripts/generate_*.py; do $(BIN)/python $$script || exit; done
	$(BIN)/python scripts/draw_conditional.py

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@

$(NPM_PACKAGES): examples/browser/package-lock.json
	cd examples/browser && npm ci --ignore-scripts --no-audit --no-fund
