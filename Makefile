# `make serve` and `make test` do all set-up, in .venv.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt

.PHONY: serve test check-tpu test-tpu test-install lint protos pins

serve: .venv/installed
	exec $(BIN)/slipstream serve "$(MODEL)" --quantization int8 $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow" $(ARGS)

# The rest of the TPU's checks: every option in the interpreter, and the compiler at full size.
check-tpu: .venv/installed-dev
	$(BIN)/pytest -m slow -rP --show-capture=stdout tests/tpu $(ARGS)

# The kernel and serving tests on real chips. Anywhere else it fails.
test-tpu: .venv/installed-dev
	$(BIN)/pytest --tpu tests/tpu/test_attention.py tests/tpu/test_serving.py $(ARGS)

# Installs a wheel, and the last commit by its git URL, and serves from each.
test-install: .venv/installed-dev
	$(BIN)/pytest tests/check_install.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=protos --pyi_out=protos \
		--grpc_python_out=protos protos/slipstream_protos/jetstream.proto

# Moves every pin to the newest version that pyproject.toml allows.
pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra dev --extra tpu --universal --upgrade \
		--python-version 3.11 --no-header --no-annotate --output-file constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Slipstream needs Python 3.11 or newer. Name one: make serve PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/installed
