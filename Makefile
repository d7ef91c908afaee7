PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# A heap that is given back between steps adds page faults, which vary by more than a callback costs.
STEADY_HEAP := MALLOC_TRIM_THRESHOLD_=1073741824 MALLOC_MMAP_THRESHOLD_=33554432

# The trainer interpreters of tests/launcher/test_isolated_install.py.
PYTHON_VERSIONS := 2.7 3.6 3.9 3.10 3.11 3.12 3.13 3.14

.PHONY: demo interpreters test test-gpu test-cgroup2 faults lint bench bench-gpu scorecard docs golden

demo: $(VENV)/demo.installed
	rm -rf demo
	$(BIN)/sysmon run -o demo/sysmon.json -- $(BIN)/python docs/examples/train_numpy.py
	$(BIN)/sysmon tail --no-follow demo/sysmon.json

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest --numprocesses 2

interpreters: $(PYTHON_VERSIONS:%=$(VENV)/interpreters/%/bin/python)

test-gpu: $(VENV)/dev.installed
	$(BIN)/python -m pytest -m gpu

test-cgroup2: $(VENV)/dev.installed
	tests/support/vm.sh $(BIN)/python -m pytest --numprocesses 2 -m root \
		tests/collectors/job tests/analysis/model/test_verdict.py tests/daemon/test_kubernetes_sidecar.py

faults: $(VENV)/dev.installed
	FAULTS_LONG=1 $(BIN)/python -m pytest -rP tests/faults

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict sysmon
	$(BIN)/lint-imports

scorecard: $(VENV)/dev.installed
	$(BIN)/python -m tests.benchmarks.scorecard

golden: $(VENV)/dev.installed
	rm -rf tests/golden/values/* tests/golden/messages/*
	UPDATE_GOLDEN=1 $(BIN)/python -m pytest tests/golden

docs: $(VENV)/demo.installed
	$(BIN)/python -m sysmon.views.field_reference > docs/fields.md
	$(BIN)/python -m sysmon.views.threshold_reference > docs/thresholds.md

bench: $(VENV)/dev.installed $(VENV)/peers/installed
	$(BIN)/python -m tests.benchmarks.step $(abspath $(VENV))/peers/bin/python
	$(BIN)/python -m tests.benchmarks.sampling $(abspath $(VENV))/peers/bin/python
	$(BIN)/python -m tests.benchmarks.slowdown $(abspath $(VENV))/peers/bin/python
	$(BIN)/python -m tests.benchmarks.footprint
	$(BIN)/python -m tests.benchmarks.load
	$(BIN)/python -m tests.benchmarks.short_epochs
	$(BIN)/python -m tests.benchmarks.frameworks
	$(STEADY_HEAP) $(BIN)/python -m tests.benchmarks.callbacks
	$(BIN)/python -m tests.benchmarks.commands
	$(BIN)/python -m tests.benchmarks.reading
	$(BIN)/python -m tests.benchmarks.accuracy
	$(BIN)/python -m tests.benchmarks.scale

bench-gpu: $(VENV)/dev.installed
	$(BIN)/python -m tests.benchmarks.nvml_calls
	$(BIN)/sysmon run -q -o $(VENV)/bench-gpu.json -- $(BIN)/python -m tests.benchmarks.gpu_slowdown

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable . numpy
	touch $@

$(VENV)/dev.installed: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[test,lint]"
	touch $@

$(VENV)/peers/installed: tests/benchmarks/peers.txt | $(VENV)/pyvenv.cfg
	$(PYTHON) -m venv $(VENV)/peers
	$(VENV)/peers/bin/python -m pip install --quiet --requirement $<
	touch $@

$(VENV)/interpreters/%/bin/python: | $(VENV)/pyvenv.cfg
	micromamba create --quiet --yes --no-pyc --override-channels --channel conda-forge \
		--prefix $(abspath $(VENV))/interpreters/$* python=$*
