PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
AZURITE := tests/azurite/node_modules/.package-lock.json
TITAN := .venv/.torchtitan

.PHONY: install demo quick test gpu lint lock

demo: $(INSTALLED)
	$(BIN)/diloco-sparse compare

quick: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m "not process and not lighthouse" --ignore tests/gpu

install: $(INSTALLED) $(AZURITE) $(TITAN)

test: install
	$(BIN)/python -m compileall -q diloco_sparse
	$(BIN)/pytest -q -n 2

# With the Python at hand, whose torch must be built for CUDA. It needs no torchft.
gpu:
	$(PYTHON) -m pytest -q tests/gpu
	PYTHONPATH=. $(PYTHON) benchmarks/round_gpu.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# Its own pins conflict with the others'.
$(TITAN): $(INSTALLED) tests/integrations/trainers/torchtitan.txt
	$(BIN)/python -m pip install --quiet --no-deps -r tests/integrations/trainers/torchtitan.txt
	touch $@

# Without npm, the tests of Azure skip.
$(AZURITE): tests/azurite/package-lock.json
	if command -v npm >/dev/null; then cd tests/azurite && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error; fi

# Pins what .venv holds. Upgrade packages there first.
lock:
	echo '# The versions that `make` installs. `make lock` writes this file.' > constraints.txt
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' >> constraints.txt
