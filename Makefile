BIN := .conda/bin
READY := .conda/.ready

.PHONY: demo test lint env

demo: $(READY)
	$(BIN)/python scripts/demo.py

test: $(READY)
	$(BIN)/python -m pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

env: $(READY)

$(READY): pyproject.toml scripts/create_env.sh
	bash scripts/create_env.sh
	touch $@
