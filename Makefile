PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
LATEST_BIN := $(CURDIR)/.venv-latest/bin
# With loadfile, only one worker sets up the stores and runs that a module's tests share.
PYTEST_OPTIONS := --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: demo docs test test-latest lint format install scatter

demo: install  ## Preprocess, train, evaluate and predict on generated data, in a new directory under demo/
	mkdir -p demo && cd "$$(mktemp -d demo/XXXXXX)" && pwd \
	&& "$(BIN)/kgmsa" preprocess --dataset demo \
	&& "$(BIN)/kgmsa" train --epochs 3 --out run \
	&& "$(BIN)/kgmsa" evaluate run \
	&& "$(BIN)/kgmsa" predict run --text "honestly the film was wonderful"

test: lint docs  ## Set KGMSA_DATA to also test on the real corpora
	OMP_NUM_THREADS=1 "$(BIN)/pytest" $(PYTEST_OPTIONS)

test-latest:  ## Run pytest on the newest versions that pyproject.toml admits; only torch is pinned
	$(PYTHON) -m venv .venv-latest
	"$(LATEST_BIN)/pip" install --quiet --upgrade --upgrade-strategy eager \
		"$$(grep '^torch==' constraints.txt)" --editable ".[dev]"
	OMP_NUM_THREADS=1 "$(LATEST_BIN)/pytest" $(PYTEST_OPTIONS)

docs: install  ## Build the site into docs/_build/html
	"$(BIN)/sphinx-build" --quiet --fresh-env --fail-on-warning docs docs/_build/html

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

format: install
	"$(BIN)/ruff" check --fix .
	"$(BIN)/ruff" format .

scatter: install  ## Build torch-scatter (a few minutes), and test the graph layers with it
	"$(BIN)/pip" install --quiet --upgrade "setuptools>=69" wheel
	"$(BIN)/pip" install --no-build-isolation --constraint constraints.txt --editable ".[scatter]"
	"$(BIN)/python" -c "import torch_scatter"
	"$(BIN)/pytest" tests/nn tests/models

install: .venv/installed

.venv/installed: pyproject.toml setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
