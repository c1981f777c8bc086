PYTHON ?= python3
BIN := .venv/bin

# uv is several times faster, but does not read pip's configuration, so pip is the fallback.
install = { $(BIN)/pip install --quiet uv && $(BIN)/uv pip install --quiet --system-certs \
	--python $(BIN)/python --editable $(1); } || $(BIN)/pip install --quiet --editable $(1)
# Without a bytecode cache, every worker process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint

run: .venv/.run-ready
	$(BIN)/stallscope run $(ARGS)

test: .venv/.dev-ready
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=tests/.imports $(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run-ready: pyproject.toml | $(BIN)/pip
	$(call install,.)
	touch $@

.venv/.dev-ready: pyproject.toml | $(BIN)/pip
	$(call install,'.[dev]')
	touch $@ .venv/.run-ready
