PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run quick test lint packages proto options manual bench tools clean

run: .venv/.run ## Start a cluster, run a batch larger than it, and show the packing
	$(BIN)/stower up --node count=2,cpus=2,memory=1g -- python examples/batch.py

quick: lint ## Lint, check types, and run the tests that need no engine, server or daemon
	$(MAKE) test ARGS='-m "not real" $(ARGS)'

test: .venv/.test ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: .venv/.dev ## Check style, types, import rules, and that the generated files are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p stower
	$(BIN)/lint-imports --no-cache
	rm -rf build/stubs && mkdir -p build/stubs && $(call protoc,build/stubs)
	for stub in build/stubs/stower/proto/*; do cmp $$stub proto/$${stub##*/} || exit 1; done
	$(BIN)/python -m tools.protocol --check
	$(BIN)/python -m tools.manual --check

packages: .venv/.dev ## Install a wheel, an sdist and a git URL elsewhere, and try them (needs micromamba)
	.ci/packages

proto: .venv/.dev ## Generate the stubs and common/model/protocol.py from proto/*.proto
	$(call protoc,src)
	$(BIN)/python -m tools.protocol

options: .venv/.run ## Generate the clients' flags and the manual's table from the table of job options
	$(BIN)/python -m tools.options

manual: options ## Generate the manual's reference of commands and settings too
	$(BIN)/python -m tools.manual

bench: .venv/.bench tools build/peers/bin/nomad ## Measure Stower beside its peers (needs root and dockerd)
	$(BIN)/python -m benchmarks $(ARGS)

TOOLS := build/tools/bin/docker-compose build/engine/bin/docker-buildx build/podman/bin/podman build/kubernetes/bin/etcd
TOOLS += build/cwltool/bin/cwltool
SPECIFICATION := build/specification/v1.51.yaml.gz
tools: $(TOOLS) $(SPECIFICATION) ## Programs and files that tests use (needs micromamba and Debian)

build/tools/bin/docker-compose:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/tools --channel conda-forge docker-cli=29 docker-compose=5

build/engine/bin/docker-buildx $(SPECIFICATION) &:
	.ci/engine build/engine build/specification

build/podman/bin/podman:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/podman --channel conda-forge podman=5

build/cwltool/bin/cwltool:
	$(PYTHON) -m venv build/cwltool && build/cwltool/bin/pip install --quiet 'cwltool==3.3.*'

build/peers/bin/nomad:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/peers --channel conda-forge nomad=1.11

build/kubernetes/bin/etcd:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/kubernetes --channel conda-forge kubernetes-server=1.34 etcd=3.4

clean:
	rm -rf .venv build src/*.egg-info

protoc = $(BIN)/python -m grpc_tools.protoc -Isrc --python_out=$(1) --grpc_python_out=$(1) \
	--mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) src/stower/proto/*.proto

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stower needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . && touch $@

.venv/.test: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]' && touch $@ .venv/.run

.venv/.bench: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,bench]' && touch $@ .venv/.test .venv/.run

.venv/.dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,dev]' && touch $@ .venv/.test .venv/.run
