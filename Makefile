PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
# --inexact keeps what is not asked for: uv itself, and the engines of `make setup-all`.
SYNC := UV_PROJECT_ENVIRONMENT="$(VENV)" .venv/bin/uv sync --frozen --inexact

.PHONY: help setup setup-all demo up test test-all lint bench bench-accuracy

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-16s %s\n", $$1, $$2}'

.venv/bin/uv:
	@$(PYTHON) -m venv .venv || { echo "Python 3.11 with its venv module is needed" \
		"(on Debian: python3.11-venv). Name another with: make PYTHON=/path/to/python"; exit 2; }
	.venv/bin/python -m pip install --quiet --disable-pip-version-check "uv>=0.9"

.venv/.installed: pyproject.toml uv.lock | .venv/bin/uv
	$(SYNC)
	@.venv/bin/python -m compileall -q src  # uv compiles all but the editable project
	@touch $@

setup: .venv/.installed  ## Install uv, meshrun and JAX into .venv

setup-all: setup  ## Add TensorFlow and PyTorch (about 9 GB)
	$(SYNC) --extra tensorflow --extra torch

demo: setup  ## Run the Prefect flow on MNIST
	@.venv/bin/meshrun demo

up: setup  ## Serve Prefect, the deployments and MLflow until Ctrl-C
	@.venv/bin/meshrun up

test: setup  ## The quick tests, with JAX alone
	.venv/bin/pytest -n 2 --dist loadfile -m "not heavy"
	@echo "Left to 'make test-all': other engines, installing from a wheel and from git, the demo,"
	@echo "DVC reruns and remotes, cancelling in Prefect, loading from MLflow, its outages,"
	@echo "and all of MNIST."

test-all: setup-all  ## The tests that `make test` leaves out
	.venv/bin/pytest -n 2 --dist loadfile -m heavy

lint: setup  ## ruff, mypy and import-linter
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: setup  ## Throughput against Keras fit; start-up time and memory
	.venv/bin/python -m benchmarks.throughput
	.venv/bin/python -m benchmarks.overhead

bench-accuracy: setup  ## Test accuracy of mnist on 5 seeds, and of mnist-sharded
	.venv/bin/python -m benchmarks.accuracy
