# Each target does everything from a fresh clone. `make PYTHON=python3.12 ...` chooses the interpreter.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Gets the programs that the machine lacks, without root.
FETCH := $(BIN)/python -m tests.support.tools
# The tests mostly wait for servers, so a few more workers than cores pay off.
WORKERS ?= 4
# The tests start omnifeed hundreds of times, and each start would otherwise compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast test-systems test-pylance14 test-flink test-ray simulate lint bench soak fuzz wheel dist java

demo: $(VENV)/.product
	$(BIN)/omnifeed demo

test: java $(VENV)/.tools
	@$(FETCH) git helm minio openssl prometheus promtool
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not systems" $(ARGS)

test-fast: $(VENV)/.tools
	$(BIN)/pytest -n 2 --dist worksteal -m "not (servers or slow or systems)" tests/store tests/feed tests/connector $(ARGS)

# `make test` runs it too, with the fixed seeds. SEEDS=1-50 tries those seeds, and a failure prints how to replay it.
simulate: $(VENV)/.tools
	SIMULATION_SEEDS=$(SEEDS) $(BIN)/pytest -n 2 --dist worksteal --ignore tests/simulation/kafka tests/simulation $(ARGS)

# By file, so that each system starts once.
test-systems: java $(VENV)/.tools
	@$(FETCH) azurite-blob connect etcd fake-gcs-server helm kube-apiserver openssl postgresql prometheus
	$(BIN)/pytest -n 2 --dist loadfile -m "systems and not ray" $(ARGS)
	$(MAKE) test-ray

# Ray looks for cloud metadata addresses, so it runs only in a network namespace that has nothing but loopback.
test-ray: java $(VENV)/.ray
	@$(FETCH) minio
	$(BIN)/python -m tests.support.isolated $(BIN)/pytest -m ray tests/ray $(ARGS)

test-flink: java $(VENV)/.tools
	$(BIN)/pytest -m flink $(ARGS)

# The Lance tests again, with the oldest supported pylance ahead of the pinned one on the path.
test-pylance14: java $(VENV)/.tools
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/pylance14 pylance==14.0.3
	export PYTHONPATH=$(CURDIR)/$(VENV)/pylance14 && $(BIN)/python -c 'import lance; assert lance.__version__ == "14.0.3"' && \
		$(BIN)/pytest -n $(WORKERS) $(ARGS) tests/store/lance tests/feed/diff tests/connector/pipeline/test_cleanups.py \
		$(patsubst %,tests/connector/pipeline/plain_tables/test_%.py,layouts operations types compactions mem_wal struct_keys)

# pyright reads Ray's types.
lint: $(VENV)/.ray
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: java $(VENV)/.ray
	$(INSTALL) --editable ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

soak: java $(VENV)/.ray
	$(BIN)/python -m tests.faults.soak --faults 1000 $(ARGS)

fuzz: $(VENV)/.tools
	$(INSTALL) --editable ".[fuzz]"
	$(BIN)/python -m tests.fuzz $(ARGS)

wheel: $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

# The sdist, and a wheel that is built from it.
dist: $(VENV)/.tools
	$(BIN)/python -m build --outdir dist .

java: $(VENV)/.tools
	@$(FETCH) kafka

$(BIN)/python:
	scripts/make-venv $(PYTHON) $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.tools: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/.product

$(VENV)/.ray: $(VENV)/.tools
	$(INSTALL) --editable ".[ray]"
	@touch $@
