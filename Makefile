BIN := .conda/bin
READY := .conda/.ready
# The tests that train no model at length, compile nothing and start no other process.
QUICK_TESTS := $(addprefix tests/,comparison data evaluation layers fast/test_cpu.py \
	$(patsubst %,modeling/test_%.py,reference refining solo stlnet rcnn) \
	weights/test_real_files.py test_packaging.py test_released.py) --ignore tests/data/test_limits.py

.PHONY: demo test test-quick lint env

demo: $(READY)
	$(BIN)/python scripts/demo.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

test-quick: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 $(QUICK_TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

env: $(READY)

$(READY): pyproject.toml scripts/create_env.sh
	bash scripts/create_env.sh
	touch $@
