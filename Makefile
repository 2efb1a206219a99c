# Each target uses $(PYTHON) if it has what the target needs, and otherwise sets up .venv.
PYTHON ?= python3
ARGS ?=
with = python="$$($(PYTHON) tools/find_python.py $(1))" && PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" "$$python"

.PHONY: demo test lint bench sanitize

demo:
	@$(call with,run) -m flag_gems

test:
	@$(call with,test) -m pytest -n auto --maxprocesses 8 $(ARGS)

lint:
	@$(call with,dev) -m ruff check .
	@$(call with,dev) -m ruff format --check .
	@$(call with,dev) -m mypy

bench:
	@$(call with,test) -m pytest benchmark $(ARGS)

# Needs a GPU. Without PyTorch's caching allocator, the sanitizer knows where each tensor ends.
TOOL ?= memcheck
sanitize:
	@python="$$($(PYTHON) tools/find_python.py test)" && PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	compute-sanitizer --tool $(TOOL) --error-exitcode 1 --kernel-name 'regex=^[a-z_]+_kernel$$' \
	"$$python" -m pytest -q -m sanitize $(ARGS)
