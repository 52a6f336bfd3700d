# Each target installs what it needs into $(VENV), so Python and make are enough.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin

.PHONY: demo test test-frameworks test-deploy soak lint

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal -m "not soak and not deploy" --ignore tests/frameworks $(TESTS)

# Against Lightning, Hugging Face, Keras, JAX, TensorFlow and a Jupyter kernel, which get a venv of their own.
test-frameworks: $(VENV)-frameworks/.installed
	$(VENV)-frameworks/bin/python -m pytest -n $(JOBS) --dist loadfile $(or $(TESTS),tests/frameworks)

# The files in deploy/. A test skips where its program is missing.
test-deploy: $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable ".[ray]" pyyaml kubernetes-validate
	$(BIN)/python -m pytest -m deploy -rs --ignore tests/frameworks $(TESTS)

# The long tests, one at a time, since some measure memory or CPU time.
soak: $(VENV)/.dev
	$(BIN)/python -m pytest -m soak --ignore tests/frameworks --timeout 1800 $(TESTS)
	$(BIN)/python -m tests.sim 0 100000 --processes $(JOBS)
	$(BIN)/python -m tests.sim 0 3000 --scale 4 --processes $(JOBS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p feedline

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[demo]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

$(VENV)-frameworks/.installed: pyproject.toml tests/frameworks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . --requirement tests/frameworks/requirements.txt
	touch $@
