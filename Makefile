# Each target uses $(PYTHON) if it has what the target needs, and otherwise sets up .venv.
PYTHON ?= python3
ARGS ?=
export BASE ?= $(shell git rev-parse --verify --quiet origin/main >/dev/null 2>&1 && echo origin/main || echo main)
with = python="$$($(PYTHON) tools/find_python.py $(1))" && PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" "$$python"
WORKERS = -n auto --maxprocesses 8 --dist worksteal
PYTEST = -m pytest $(WORKERS)
NEED_OP = $${OP:?name an operator, as in OP=gather_backward}

.PHONY: demo test lint lint-workflows new-op gate check-coverage wheel bench pr-report export records figures sanitize

demo:
	@$(call with,run) -m flag_gems

test:
	@$(call with,test) $(PYTEST) $(ARGS)

lint:
	@$(call with,test) -m ruff check .
	@$(call with,test) -m ruff format --check .
	@$(call with,test) -m mypy

lint-workflows:
	actionlint

new-op:
	@: "$(NEED_OP)" && $(call with,test) tools/new_op.py "$$OP"

# Kernels are hidden from any GPU, because only the interpreter shows which of their lines ran.
gate:
	@git merge-base "$$BASE" HEAD >/dev/null || { echo "Set BASE to the branch to compare with." >&2; exit 2; }
ifdef OP
	@$(call with,test) tools/gate_op.py "$$OP" --base "$$BASE" $(WORKERS) $(ARGS)
else
	@export CUDA_VISIBLE_DEVICES= && $(call with,test) $(PYTEST) --cov --cov-report= --cov-fail-under=0 $(ARGS)
	@$(MAKE) --no-print-directory check-coverage
endif

# Judges the coverage of the latest run.
check-coverage:
	@$(call with,test) tools/check_coverage.py --base "$$BASE"

# Builds the wheel, then installs and runs it outside the checkout.
wheel:
	@python="$$($(PYTHON) tools/find_python.py run)" && away="$$(mktemp -d)" && trap 'rm -r "$$away"' EXIT && \
	rm -rf build/lib dist/flag_gems-*.whl && "$$python" -m pip wheel --quiet --no-deps --wheel-dir dist . && \
	"$$python" -m pip install --quiet --no-deps --target "$$away" dist/flag_gems-*.whl && \
	cd "$$away" && "$$python" -m flag_gems

bench:
	@$(call with,test) -m pytest benchmark $(ARGS)

pr-report:
	@: "$(NEED_OP)" && $(call with,test) tools/measure_pr.py "$$OP" --base "$$BASE" $(ARGS)

export:
	@: "$(NEED_OP)" && { [ -n "$$INTO" ] || OUT="$${OUT:-build/export/$$OP}"; } && \
	$(call with,test) tools/export_op.py "$$OP" $${INTO:+--into "$$INTO"} $${OUT:+--out "$$OUT"} $(ARGS)

# Needs a GPU, and a tree without local changes.
records:
	@$(call with,test) tools/record_figures.py $(ARGS)

# Rewrites the manual's generated tables and its plots.
figures:
	@$(call with,test) tools/operator_table.py
	@$(call with,test) tools/derived_tables.py
	@for record in docs/records/*.json; do $(call with,test) tools/pr_report.py "$$record" --update docs/performance.md || exit; done
	@$(call with,test) tools/pr_report.py docs/records/bsr.json --only "bsr @ dense" --plot docs/bsr.svg >/dev/null

# Needs a GPU. Without PyTorch's caching allocator, the sanitizer knows where each tensor ends.
# Triton 3.9 tries a driver call that may fail, so failed calls are not errors here.
# It crashes when it follows the workers of xdist, so each file has a sanitizer and a process of its own.
# By default it has ports for ten processes, and gives up on one that is slow to import torch.
TOOL ?= memcheck
FILES ?= $(shell grep -rl --include='test_*.py' 'mark\.sanitize' tests)
sanitize:
	@python="$$($(PYTHON) tools/find_python.py test)" && export PYTORCH_NO_CUDA_MEMORY_CACHING=1 && \
	printf '%s\n' $(FILES) | xargs -P "$$(getconf _NPROCESSORS_ONLN)" -n 1 \
	compute-sanitizer --tool $(TOOL) --error-exitcode 1 --report-api-errors no --kernel-name 'regex=^gems_[a-z_]+_kernel$$' \
	--target-processes application-only --launch-timeout 0 --max-connections 64 "$$python" -m pytest -q -m sanitize $(ARGS)
