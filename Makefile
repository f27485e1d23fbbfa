PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint notebooks benchmark

demo: .venv/installed-base
	$(BIN)/flowopt compare --out out

test: .venv/installed-test
	$(BIN)/pytest -n auto --dist loadfile

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The root is the whole clone, so that links to docs/ open. JupyterLab refuses to start as root, as in a container,
# unless it is told.
notebooks: .venv/installed-notebooks
	$(BIN)/jupyter lab --notebook-dir . --LabApp.default_url /lab/tree/notebooks $(if $(filter 0,$(shell id -u)),--allow-root)

benchmark: .venv/installed-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra. heyoka's newest releases may have no wheel, and building it takes hours.
.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --only-binary heyoka --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
