PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs lock quick test test-gpu-host lint types

# Most installed files are never imported, so Python compiles each at its first use, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

# A current pip installs in little over half the time of the one that comes with Python 3.11.
define install
	$(PYTHON) -m venv --upgrade-deps .venv > /dev/null
	$(BIN)/pip install -qq --no-compile --constraint constraints.txt --editable '$(1)'
	touch $@
endef

$(BIN)/rayform: pyproject.toml constraints.txt
	$(call install,.)

.venv/ready: pyproject.toml constraints.txt
	$(call install,.[dev])

demo: $(BIN)/rayform
	$(BIN)/rayform run examples/invoices/job.yaml --overwrite
	$(BIN)/rayform report out/demo

# No Ray and no kernel compilation: engines run on plain torch. It leaves out the tests that are marked slow.
quick: .venv/ready
	$(BIN)/pytest --quick --numprocesses 2 --dist loadfile --no-loadscope-reorder --max-worker-restart 0

# PYTEST_ADDOPTS=--durations=30 shows where the time goes, by test and by file.
# Three processes keep two cores busy, since many tests wait for Ray. tests/conftest.py sets the order.
# A process that replaced a crashed one would be given the same test again.
test: .venv/ready
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --max-worker-restart 0

# The host's side of the GPU path, on a driver whose kernels do nothing. It installs torch's CUDA build in the user's cache.
test-gpu-host: .venv/ready
	$(BIN)/python -m tests.gpu_host.null_driver -m pytest tests/gpu_host

# mkdocstrings, like mypy below, reads a copy of the packages in their installed layout.
docs: .venv/ready
	rm -rf build/api && mkdir -p build/api && cp -r rayform build/api
	cp -r actors cluster jobs kernels params build/api/rayform
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# torch's local version is left out, so that the lock file allows its CUDA build too.
lock: .venv/ready
	{ head -1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.new
	mv constraints.new constraints.txt

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow pyproject.toml's mapping of folders, so it checks a copy in the installed layout.
types: .venv/ready
	@layout=$$(mktemp -d) && trap 'rm -rf "$$layout"' EXIT && \
	cp -r rayform "$$layout" && cp -r actors cluster jobs kernels params "$$layout/rayform" && cd "$$layout" && \
	"$$OLDPWD/$(BIN)/mypy" --config-file "$$OLDPWD/pyproject.toml" --cache-dir "$$OLDPWD/.mypy_cache" -p rayform
