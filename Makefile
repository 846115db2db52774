PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test lint types

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/ready
	$(BIN)/rayform run examples/venues/job.yaml --output out/demo --overwrite

# Three processes keep two cores busy, since many tests wait for Ray. tests/conftest.py sets the order.
test: .venv/ready
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow pyproject.toml's mapping of folders, so it checks a copy in the installed layout.
types: .venv/ready
	@layout=$$(mktemp -d) && trap 'rm -rf "$$layout"' EXIT && \
	cp -r rayform "$$layout" && cp -r actors cluster jobs kernels params "$$layout/rayform" && cd "$$layout" && \
	$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache -p rayform
