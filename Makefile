PYTHON = python3
MODEL = HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT = HuggingFaceTB/SmolLM2-135M-Instruct
# More options for `demo`, `serve` and the tests, as in: make serve ARGS="--tp 2"
ARGS =

BIN := .venv/bin
INSTALLED := .venv/.installed
# Folders too, so that removing a file rebuilds the extension.
NATIVE_SOURCES := $(shell find workers/csrc)
CPP_FILES := $(filter %.cpp %.h,$(NATIVE_SOURCES) $(shell find tests))
# Unlike `-c`, these reach the environment in which pip builds the extension.
PIP := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/python -m pip

.PHONY: install demo serve test test-full lint format

install: $(INSTALLED)

demo: install
	$(BIN)/truedraft demo --model $(MODEL) --draft $(DRAFT) $(ARGS)

serve: install
	$(BIN)/truedraft serve --model $(MODEL) --draft $(DRAFT) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

test-full: install
	$(BIN)/pytest --full $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP_FILES)

# pip comes last, so a half-made environment is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("truedraft needs Python 3.11 or newer: name one with PYTHON=")'
	$(PYTHON) -m venv .venv

# dflash is a test oracle, whose own requirements would replace our torch and transformers.
$(INSTALLED): pyproject.toml constraints.txt $(NATIVE_SOURCES) | $(BIN)/pip
	@echo "Installing into .venv and compiling the kernels, which takes a few minutes."
	@$(PIP) install --editable '.[dev]'
	@$(PIP) install --quiet --no-deps dflash
	@touch $@
