PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: demo test sweeps lint bench

demo: .venv/installed
	$(BIN)/qcompile train
	$(BIN)/qcompile build --out build/demo-host
	$(BIN)/qcompile build --target arm --out build/demo-arm
	$(BIN)/qcompile eval build/demo-host --data digits
	@if [ "$$(uname -m)" = aarch64 ] || command -v qemu-aarch64 >/dev/null; then \
		$(BIN)/qcompile eval build/demo-arm --data digits; \
	else \
		echo "To run build/demo-arm here too: apt install qemu-user libc6-arm64-cross"; \
	fi

test: .venv/installed-dev
	$(PYTEST) -m "not sweep"

sweeps: .venv/installed-dev
	$(PYTEST) -m sweep

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python benchmarks/speed.py $(if $(LARQ),--larq $(LARQ)) $(OPTIONS)
	$(BIN)/python benchmarks/tables.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
