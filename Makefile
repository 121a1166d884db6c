PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
# --inexact keeps what is not asked for: uv itself, and the engines of `make setup-all`.
SYNC := UV_PROJECT_ENVIRONMENT="$(VENV)" .venv/bin/uv sync --frozen --inexact
# tpu, gpu or cpu; by default, the best that this machine has.
ACCELERATOR ?=
KIND := $(or $(ACCELERATOR),$$(.venv/bin/python -m meshrun.hardware))
EXTRA := $$(echo $(KIND) | sed -n 's/^tpu$$/--extra tpu/p; s/^gpu$$/--extra cuda/p')
INSTALLED := .venv/.installed$(ACCELERATOR)
# tests/conftest.py puts the files in order.
PYTEST := PATH="$$PATH:$(CURDIR)/.venv-minio/bin" .venv/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: help setup setup-all demo up test test-all test-full lint record-release verify bench bench-gpu bench-accuracy bench-engines bench-memory bench-models bench-photos bench-text bench-regress bench-long bench-runs chaos

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-16s %s\n", $$1, $$2}'

.venv/bin/uv:
	@$(PYTHON) -m venv .venv || { echo "Python 3.11 with its venv module is needed" \
		"(on Debian: python3.11-venv). Name another with: make PYTHON=/path/to/python"; exit 2; }
	.venv/bin/python -m pip install --quiet --disable-pip-version-check "uv>=0.9"

$(INSTALLED): pyproject.toml uv.lock | .venv/bin/uv
	$(SYNC)
	$(SYNC) $(EXTRA)
	@.venv/bin/python -m compileall -q src  # uv compiles all but the editable project
	@touch $@

setup: $(INSTALLED)  ## Install uv, meshrun, JAX and its driver for this machine's accelerator

setup-all: setup  ## Add TensorFlow, PyTorch, timm, transformers, TFDS and buckets (about 9 GB)
	$(SYNC) $(EXTRA) --extra tensorflow --extra torch --extra tfds --extra s3 --extra gs --group reference --group servers

demo: setup  ## Run the Prefect flow on MNIST
	@.venv/bin/meshrun demo

up: setup  ## Serve Prefect, the deployments and MLflow until Ctrl-C
	@.venv/bin/meshrun up

test: setup  ## The quick tests, with JAX alone
	$(PYTEST) -m "not heavy and not full"
	@echo "'make test-all' adds the other engines, Prefect, DVC, serving, retraining, many hosts"
	@echo "and installing from a wheel. 'make test-full' runs every test."

# A real S3 server for the tests of buckets, which are skipped without one.
.venv-minio/bin/minio:
	if command -v micromamba; then micromamba create -qy -p ./.venv-minio -c conda-forge minio-server; fi

test-all: setup-all .venv-minio/bin/minio  ## What CI adds to `make test`: every engine and entry point
	$(PYTEST) -m "heavy and not full"

test-full: setup-all .venv-minio/bin/minio  ## Every test, with the rest of each matrix
	$(PYTEST)

lint: setup  ## ruff, mypy and import-linter
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# It needs every engine, as its tests do: the fields of the JSON depend on which are installed.
# With RELEASE=FOLDER, it records that checkout instead, after `make setup-all` there.
record-release: $(if $(RELEASE),,setup-all)  ## Record HEAD's workspace and public names in tests/releases/
	"$(or $(RELEASE),.)/.venv/bin/python" -m tests.releases.record

verify: setup-all  ## The same answer: every engine, device count and plan, on two models
	.venv/bin/meshrun verify mnist-sharded
	.venv/bin/meshrun verify mnist-tpu

bench: setup-all  ## Every engine against Keras fit, a JAX loop and PyTorch; start-up (over an hour)
	@status=0; for part in throughput timm_speed loop_cost race start_up overhead; do \
		.venv/bin/python -m benchmarks.$$part || status=1; done; exit $$status

bench-gpu:  ## ResNet-50, GPT-2 and MNIST on a GPU. It installs nothing: PYTHON needs Keras, SciPy and an engine
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu $(ARGS)

bench-accuracy: setup  ## Test accuracy of mnist on 5 seeds, and of mnist-sharded
	.venv/bin/python -m benchmarks.accuracy

bench-engines: setup-all  ## Accuracy under Adam on each engine; mnist-tpu; resnet50-synthetic-small
	.venv/bin/python -m benchmarks.engines

bench-memory: setup-all  ## What fsdp and remat save, and the plan's estimate against what is measured
	.venv/bin/python -m benchmarks.memory $(ARGS)

bench-models: setup-all  ## 75 families of timm and transformers, and 16 models of text, on JAX and TensorFlow, against PyTorch
	.venv/bin/python -m benchmarks.models $(ARGS)

bench-photos: setup-all  ## With PHOTOS=FOLDER: preparing, memory, one changed photo, `photos`, and cassava's recipe
	.venv/bin/python -m benchmarks.preparing "$(PHOTOS)"
	.venv/bin/python -m benchmarks.pieces "$(PHOTOS)"
	.venv/bin/python -m benchmarks.photos "$(PHOTOS)"

bench-text: setup-all  ## With BANKING77=FOLDER: gpt's losses and speed, `tickets`, and the memory of preparing
	@status=0; for part in shakespeare 'tickets $(BANKING77)' text_preparing; do \
		.venv/bin/python -m benchmarks.$$part || status=1; done; exit $$status

bench-regress: setup  ## How often `meshrun regress` is right, in 20 trials each (over an hour)
	.venv/bin/python -m benchmarks.regress

bench-long: setup  ## The cost of checkpoints; memory and MLflow at 460,000 steps
	.venv/bin/python -m benchmarks.checkpoints
	.venv/bin/python -m benchmarks.long_run

bench-runs: setup  ## A sweep against ten commands; the time of `meshrun runs` on 1,000 run folders
	.venv/bin/python -m benchmarks.sweep
	.venv/bin/python -m benchmarks.listing

chaos: setup  ## Kill sharded two-process runs at 50 seeded moments; all must end with the right weights
	.venv/bin/python -m benchmarks.chaos
