BIN := .conda/bin
READY := .conda/.ready

.PHONY: demo test lint env

demo: $(READY)
	$(BIN)/python scripts/demo.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

env: $(READY)

$(READY): pyproject.toml scripts/create_env.sh
	bash scripts/create_env.sh
	touch $@
