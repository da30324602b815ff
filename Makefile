# `make serve` and `make test` do all set-up, in .venv.
PYTHON ?= python3
NEWEST_PYTHON ?= >=3.12
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
# A CPU does best with w8a8, and a TPU with int8.
QUANTIZATION ?= $(if $(wildcard /dev/vfio/[0-9]* /dev/accel[0-9]*),int8,w8a8)

BIN := .venv/bin
SPREAD := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
QUICK := -m "not slow" $(SPREAD)
SETUP := PYTHON="$(PYTHON)" deploy/setup.sh

.PHONY: serve test test-slow check-tpu check-interpreter test-tpu test-install test-deploy
.PHONY: test-kubernetes test-newest test-tunix fuzz bench peers lint reference protos pins

# Without bytecode, each process that these start would compile our source again.
serve bench test test-slow check-interpreter check-tpu: export PYTHONDONTWRITEBYTECODE :=

serve: .venv/installed
	exec $(BIN)/slipstream serve "$(MODEL)" --quantization $(QUANTIZATION) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest $(QUICK) $(ARGS)

# Real checkpoints in every layout, the rarer kernel variants and the slower faults.
test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow --ignore tests/tpu $(SPREAD) $(ARGS)

# The quick tests on the newest release of everything, beside transformers. JAX's needs Python 3.12.
test-newest: $(BIN)/uv
	$(BIN)/uv venv --quiet --no-project --clear --python "$(NEWEST_PYTHON)" .venv/newest
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv/newest --upgrade \
		--editable '.[dev]' transformers
	.venv/newest/bin/python -c 'import jax, transformers; print("JAX", jax.__version__)'
	.venv/newest/bin/pytest $(QUICK) --default-xla-flags $(ARGS)

# Trains with Tunix through our adapter, in an environment of its own. Tunix asks for a safetensors
# below 0.8, which neither we nor transformers can use, and it works with ours.
test-tunix: $(BIN)/uv
	$(BIN)/uv venv --quiet --no-project --clear --python $(BIN)/python .venv/tunix
	echo 'safetensors>=0.8' | $(BIN)/uv pip install --quiet --python .venv/tunix --overrides - \
		--constraints constraints.txt --editable . hypothesis pytest pytest-xdist google-tunix==0.1.7
	.venv/tunix/bin/pytest tests/check_tunix.py $(ARGS)

# Ten minutes for each parser of ours, and schemathesis against a server on loopback.
fuzz: .venv/installed-dev
	$(BIN)/pytest tests/fuzz/test_parsers.py --fuzz-seconds 600 --numprocesses auto -rP
	$(BIN)/pytest tests/fuzz/check_openapi.py -rP

# The rest of the TPU's checks: every option in the interpreter, and the compiler at full size.
# It installs libtpu, which no other target asks for on a machine without chips.
# It took 20 minutes on two cores. Its case for v5e-16 has never been run.
check-tpu: .venv/installed-tpu
	$(BIN)/pytest --require-libtpu -m slow -rP --show-capture=stdout tests/tpu $(ARGS)

# The part of that which needs no libtpu.
check-interpreter: .venv/installed-dev
	$(BIN)/pytest -m "slow and not libtpu" tests/tpu $(SPREAD) $(ARGS)

# The kernel and serving tests on real chips. Anywhere else it fails. On a VM from `tpu.sh up`, run
# it in ~/slipstream-upload, after `sudo systemctl stop slipstream` has freed the chips.
test-tpu: .venv/installed-dev
	$(BIN)/pytest --tpu tests/tpu/test_attention.py tests/tpu/test_short_spans.py \
		tests/tpu/test_serving.py $(ARGS)

# Installs a wheel, and the last commit by its git URL, and serves from each.
test-install: .venv/installed-dev
	$(BIN)/pytest tests/check_install.py

# Deploys to a scratch folder from Python 3.10, and serves as a user made for it. It needs root.
test-deploy: .venv/installed-dev
	$(BIN)/pytest tests/deploy/check_vm.py $(ARGS)

# The image, the manifests and the monitoring. It needs root, kustomize, prometheus and mmdebstrap.
# Kubernetes' schemas are large, so they stay out of .venv.
test-kubernetes: .venv/installed-dev
	$(BIN)/uv run --quiet --no-project --python $(BIN)/python \
		--with kubernetes-validate==1.37.0 python -m pytest --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder tests/deploy/kubernetes/check_*.py $(ARGS)

# Runs the recipes for this machine, or those named in ARGS, and writes summary.md again.
bench: .venv/installed
	$(BIN)/slipstream-bench reproduce $(ARGS)

# Builds llama.cpp, vLLM and OpenVINO GenAI in .peers, for the recipes that run beside them.
peers:
	benchmarks/peers.sh

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck --external-sources .ci/run benchmarks/*.sh deploy/*.sh deploy/client/*.sh

# Writes the page of flags and metrics from their declarations.
reference: .venv/installed
	$(BIN)/python -m slipstream_server.cli.reference >docs/reference.md

protos: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=protos --pyi_out=protos \
		--grpc_python_out=protos protos/slipstream_protos/*.proto

# Moves every pin to the newest version that pyproject.toml allows.
# ml-dtypes 0.7.0 is passed over: importing it takes 0.7 s, in every process that loads JAX.
pins: $(BIN)/uv
	echo 'ml-dtypes!=0.7.0' | $(BIN)/uv pip compile --quiet pyproject.toml --constraints - \
		--extra dev --extra tpu --universal --upgrade \
		--python-version 3.11 --no-header --no-annotate --output-file constraints.txt

$(BIN)/uv:
	$(SETUP) --bare .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(SETUP) .venv
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(SETUP) .venv dev
	touch $@ .venv/installed

.venv/installed-tpu: .venv/installed-dev
	@$(SETUP) .venv tpu || { \
		echo "libtpu could not be installed. 'make check-interpreter' runs what needs none." >&2; \
		exit 1; }
	touch $@
