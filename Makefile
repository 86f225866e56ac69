PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Exports are tested in the transformers that many servers pin. Its other requirements are in .venv already.
TRANSFORMERS_4 := transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
# The least torch that pyproject.toml allows.
OLDEST_TORCH := $(shell sed -n 's/.*"torch>=\([0-9.]*\),.*/\1/p' pyproject.toml)
OLDEST := .venv-oldest
# On two cores, a third worker runs while another waits for a disk, SLURM or a timeout.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-rest test-all oldest-torch test-oldest oldest-plain oldest-zero test-gpu benchmark-gpu lint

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

# Its download is long, and needs no .venv, so it can go on beside other work.
oldest-torch: $(OLDEST)/torch-$(OLDEST_TORCH)

$(OLDEST)/torch-$(OLDEST_TORCH): constraints.txt tests/oldest/install.sh
	PYTHON=$(PYTHON) tests/oldest/install.sh torch $(OLDEST) $(OLDEST_TORCH)
	touch $@

test-oldest: $(INSTALLED) oldest-torch
	tests/oldest/install.sh link $(OLDEST) .venv
	$(MAKE) --jobs=2 --output-sync oldest-plain oldest-zero

# QLoRA, plain and compiled, with no DeepSpeed.
oldest-plain:
	PARITY_ONLY=qlora $(OLDEST)/bin/pytest --numprocesses=2 --dist=loadgroup -m 'not gpu' \
		-k '(not test_parity or (2-ranks and qlora)) and not deepspeed_still' \
		tests/oldest/test_oldest.py tests/parity/test_parity.py tests/test_compat.py tests/engines/test_upstream.py \
		tests/worker/test_allocator.py

# One model, whose cases cover each engine and axis.
oldest-zero:
	PARITY_ONLY=mistral PYTHONPATH=$(abspath $(OLDEST))/deepspeed $(OLDEST)/bin/pytest -m 'not gpu' \
		-k 'mistral and 2-ranks and not compiled' tests/parity/test_parity.py

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu --no-skips

benchmark-gpu: $(INSTALLED)
	-$(BIN)/pip install --quiet --no-deps --retries 0 liger-kernel==0.8.7
	$(BIN)/python -m benchmarks.gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
