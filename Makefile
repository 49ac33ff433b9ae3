PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
WITH_FLAX := .venv/.with-flax
OLDEST := .venv/oldest
BACKENDS := .venv/backends
MAMBA ?= micromamba
WHEELHOUSE := wheelhouse
# Empty, so that variables of these names in the environment do not count.
PYTHON_VERSION :=
MACHINE :=
# The tests start thousands of processes, and each would compile the package and its trainer anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-slurm test-backends test-trainers test-oldest test-all test-gpu lint wheelhouse

# ARGS picks another search: make run ARGS="search_config=gpt3/7b"
run: $(INSTALLED)
	$(BIN)/python main.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

# These need root, and Debian's slurm-wlm, munge and iproute2.
test-slurm: $(INSTALLED)
	scripts/with_slurm.sh $(BIN)/python -m pytest -m slurm

# These need root, iproute2 and micromamba.
test-backends: $(INSTALLED) $(BACKENDS)/.installed
	scripts/with_backends.sh $(BACKENDS) $(BIN)/python -m pytest -m backends

# These need Chromium on the PATH.
test-slow: $(WITH_FLAX)
	$(BIN)/python -m pytest -m slow

# These install releases of Megatron, torchtitan, vLLM and, with micromamba, llama.cpp under .venv/releases/.
test-trainers: $(INSTALLED)
	$(BIN)/python -m pytest -m trainers

# The engine's main tests on the oldest torch, transformers and accelerate that it supports. They need micromamba.
# Left out are torch.compile, which takes minutes; what needs DeepSpeed or TRL; and the count of stock transformers'
# FLOPs, which in 5.17 includes the rotary angles. So is the estimated memory, which describes a later transformers' code.
test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest -m 'not gpu' tests/worker/test_equal_losses.py tests/worker/test_memory.py \
	    tests/worker/test_generation.py tests/worker/test_tuning.py tests/models/test_contract.py \
	    tests/models/test_other.py tests/trainers/test_pytorch.py \
	    -k 'not (compiling or deepspeed or second_device or flops_equal or estimated_memory or runs_whole)'

# Two suites at a time, the longest first. Nothing is installed into .venv while they run.
test-all: $(WITH_FLAX)
	$(MAKE) --jobs=2 --output-sync=target test-trainers test-slow test-slurm test-backends test-oldest test

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a container without a network: make wheelhouse PYTHON_VERSION=3.12 [MACHINE=aarch64]
wheelhouse:
	$(PYTHON) scripts/wheelhouse.py --folder '$(WHEELHOUSE)' \
	    $(addprefix --python-version=,$(PYTHON_VERSION)) $(addprefix --machine=,$(MACHINE))

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(WITH_FLAX): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[flax]'
	touch $@

$(BACKENDS)/.installed:
	rm -rf $(BACKENDS)
	$(MAMBA) create --yes --quiet --prefix '$(abspath $(BACKENDS))' --override-channels --channel conda-forge \
	    kubernetes-server=1.34 kubernetes-client=1.34 etcd openssh
	touch $@

# PyPI has no CPU build of an old torch, and conda-forge has.
$(OLDEST)/.installed: pyproject.toml
	@command -v $(MAMBA) >/dev/null || { echo "$(MAMBA) is not on the PATH. Install it, or name another: MAMBA=conda"; exit 1; }
	rm -rf $(OLDEST)
	$(MAMBA) create --yes --quiet --prefix '$(abspath $(OLDEST))' --override-channels --channel conda-forge \
	    python=3.12 'pytorch=2.10.*=cpu*' numpy pandas pip
	$(OLDEST)/bin/python -m pip install --quiet 'transformers==5.17.*' 'accelerate==1.15.*' peft hypothesis pytest
	$(OLDEST)/bin/python -m pip install --quiet --editable .
	$(OLDEST)/bin/python -c 'import torch, transformers; assert (torch.__version__[:5], transformers.__version__[:5]) == ("2.10.", "5.17.")'
	touch $@
