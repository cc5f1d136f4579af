PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
# Most of PyTorch's modules are never imported, so they are compiled at first use and not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint

# Needs the network only when pyproject.toml differs from the copy made at the last install.
install:
	@test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	@cmp -s pyproject.toml "$(VENV)/installed.toml" || \
		{ echo "Installing PyTorch and the development tools into $(VENV); this takes minutes"; \
		  "$(BIN)/python" -m pip install --quiet --no-compile --editable '.[dev]' && cp pyproject.toml "$(VENV)/installed.toml"; }

demo: install
	@rm -rf build/demo && mkdir -p build/demo
	cd build/demo && "$(BIN)/cifar-edge" train --data shapes --epochs 4
	cd build/demo && "$(BIN)/cifar-edge" export --format onnx
	"$(BIN)/cifar-edge" predict examples/triangle.png --model build/demo/model.onnx
	"$(BIN)/cifar-edge" predict examples/ship.png --model cnn

# Two processes of one thread each are faster than one of two threads.
test: install
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest --numprocesses 2 --dist worksteal

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
