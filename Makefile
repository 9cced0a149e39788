PYTHON = python3
MODEL = HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT = HuggingFaceTB/SmolLM2-135M-Instruct
# More options for `demo`, `serve` and the tests, as in: make serve ARGS="--tp 2"
ARGS =

BIN := .venv/bin
# A file's tests share their servers, so each file stays in one process.
# Bytecode is cached, since every process of every server would otherwise compile the sources.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALLED := .venv/.installed
# Folders too, so that removing a file rebuilds the extension.
NATIVE_SOURCES := $(shell find workers/csrc)
CPP_FILES := $(filter %.cpp %.h,$(NATIVE_SOURCES) $(shell find tests))
# Unlike `-c`, these reach the environment in which pip builds the extension.
PIP := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/python -m pip
# Where `make tools` puts the programs that tests and lints need. Any others on the PATH do as well.
TOOLS := build/tools
BUF := $(or $(wildcard $(TOOLS)/bin/buf),buf)
HELM := $(or $(wildcard $(TOOLS)/bin/helm),helm)
CONDA_TOOLS := 'buf>=1.32' 'grpcurl>=1.9' 'kubernetes-helm>=4' 'kubernetes-server>=1.30' 'kubernetes-client>=1.30' 'etcd>=3.4' \
	'bubblewrap>=0.8' 'docker-compose>=2'
CHART := helm/truedraft
# Other people's agents and libraries, which tests/integrations runs. Their requirements conflict with ours.
CLIENTS := build/clients
NPM_CLIENTS := @openai/codex@0.177.4 opencode-ai@1.19.5
PIP_CLIENTS := 'pydantic-ai-slim[openai,anthropic]==2.85.0' langchain==1.7.1 langchain-openai==1.8.11 langchain-anthropic==1.9.3 \
	litellm==1.115.1 'lm-eval[api]==0.4.13' transformers==5.27.1

.PHONY: install tools conda-tools debian-tools arm-tools clients demo serve test test-full lint lint-proto lint-chart format

install: $(INSTALLED)

tools: conda-tools debian-tools

# `create` would empty a folder that is in use.
conda-tools:
	@command -v micromamba >/dev/null || { echo "make tools needs micromamba. Without it, put buf, grpcurl, helm, kubectl, kube-apiserver, kube-controller-manager, etcd, bwrap and docker-compose on the PATH." >&2; exit 1; }
	micromamba $(if $(wildcard $(TOOLS)/conda-meta),install,create) --yes --quiet --prefix $(CURDIR)/$(TOOLS) --override-channels --channel conda-forge $(CONDA_TOOLS)

# conda-forge has no promtool and no ip. Prometheus is unpacked, since installing it starts a service.
debian-tools: conda-tools
	@command -v apt-get >/dev/null || { echo "make tools needs apt-get. Without it, put prometheus, promtool and ip on the PATH." >&2; exit 1; }
	@test -x $(TOOLS)/bin/promtool || { cd $(TOOLS) && apt-get -qq download prometheus && \
		dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x --strip-components 2 ./usr/bin/prometheus ./usr/bin/promtool && rm prometheus_*.deb; }
	@PATH=$$PATH:/usr/sbin command -v ip >/dev/null || apt-get install --yes --quiet --no-install-recommends iproute2

# With these, `make test-full` runs the Arm kernels on any CPU.
arm-tools:
	apt-get install --yes --quiet --no-install-recommends g++-aarch64-linux-gnu qemu-user

clients: $(CLIENTS)/.installed

demo: install
	$(BIN)/truedraft demo --model $(MODEL) --draft $(DRAFT) $(ARGS)

serve: install
	$(BIN)/truedraft serve --model $(MODEL) --draft $(DRAFT) $(ARGS)

test: install
	$(PYTEST) $(ARGS)

test-full: install clients
	$(PYTEST) --full $(ARGS)

lint: install lint-proto lint-chart
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

lint-proto:
	@command -v $(BUF) >/dev/null || { echo "buf is missing: run \`make tools\`, or install buf on the PATH." >&2; exit 1; }
	$(BUF) lint proto
	$(BUF) breaking proto --against proto/released.binpb

lint-chart:
	@command -v $(HELM) >/dev/null || { echo "helm is missing: run \`make tools\`, or install helm on the PATH." >&2; exit 1; }
	@for preset in $(CHART)/presets/*.yaml; do \
		echo "helm lint $(CHART) --values $$preset"; \
		$(HELM) lint $(CHART) --strict --quiet --values $$preset --values tests/helm/everything.yaml || exit 1; \
	done

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

# pip comes last, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("truedraft needs Python 3.11 or newer: name one with PYTHON=")'
	$(PYTHON) -m venv .venv

# dflash and speculators are test oracles, whose own requirements would replace our torch and transformers.
$(INSTALLED): pyproject.toml constraints.txt $(NATIVE_SOURCES) | $(BIN)/pip
	@echo "Installing into .venv and compiling the kernels, which takes a few minutes."
	@$(PIP) install --editable '.[dev]'
	@$(PIP) install --quiet --no-deps dflash speculators
	@touch $@

$(CLIENTS)/.installed: Makefile
	@command -v npm >/dev/null || { echo "The coding agents need Node.js and npm. To skip their tests and those of the libraries, run: make -o clients test-full" >&2; exit 1; }
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --no-compile $(PIP_CLIENTS)
	npm install --global --prefix $(CLIENTS) --allow-scripts=opencode-ai --no-audit --no-fund $(NPM_CLIENTS)
	@touch $@
