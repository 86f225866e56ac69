PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Exports are tested in the transformers that many servers pin. Its other requirements are in .venv already.
TRANSFORMERS_4 := transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-rest test-all test-gpu benchmark-gpu lint

install: $(INSTALLED)

# torch goes first, since DeepSpeed's build looks for it.
$(INSTALLED): pyproject.toml constraints.txt Makefile
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target .venv/transformers4 $(TRANSFORMERS_4)
	touch $@

demo: $(INSTALLED)
	$(BIN)/shardwise train demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow and not system and not gpu'

# Many ranks, many launches, and system packages. Whatever is skipped is named at the end.
test-rest: $(INSTALLED)
	$(PYTEST) -m 'slow or system or gpu'

test-all: test test-rest

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu --no-skips

benchmark-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
