PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
PYTEST := -m pytest --dist worksteal

.PHONY: demo test test-slow test-cuda test-gpu test-xla test-oldest test-latest test-windows test-spawn test-trials test-kills test-all lint bench docs

demo: .venv/has-accel
	$(BIN)/python examples/demo.py $(ARGS)

# Three workers keep two cores busy, since many tests wait for a peer or a timeout.
test: lint
	$(BIN)/python $(PYTEST) -n 3 --ignore tests/end_to_end --ignore tests/cuda -m "not slow" $(ARGS)

test-slow: .venv/has-tools
	$(BIN)/python $(PYTEST) -n 2 --ignore tests/end_to_end --ignore tests/cuda -m slow $(ARGS)

# On GPUs if there are any, and else on a simulated CUDA device, which g++ builds once.
test-cuda: .venv/has-tools
	$(BIN)/python $(PYTEST) -n 2 tests/cuda $(ARGS)

# For whoever has a GPU. It runs on $(PYTHON) and its torch as they are, and installs nothing.
test-gpu:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

# What needs torch_xla, and what leans on torch's version, on the oldest torch that accel supports.
test-xla: .venv-xla/has-tools
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python $(PYTEST) -n 2 -m "xla or (torch_version and not slow)" $(ARGS)

# The slow ones of those, which test-all runs on the pinned torch alone.
test-oldest: .venv-xla/has-tools
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python $(PYTEST) -n 2 -m "torch_version and slow and not xla" $(ARGS)

# What leans on torch's version, on the newest that pip offers. Not in test-all, which a release must not break.
test-latest:
	$(PYTHON) -m venv .venv-latest
	.venv-latest/bin/python $(INSTALL) --upgrade torch --editable ".[test]"
	.venv-latest/bin/python -c "import torch; print('torch', torch.__version__)"
	.venv-latest/bin/python $(PYTEST) -n 2 -m torch_version $(ARGS)
	.venv-latest/bin/python $(PYTEST) tests/structure

# A core set on Windows' own Python and torch, under Wine. Not in test-all. It needs `wine`, and conda or one of its kin.
WINDOWS_TESTS := tests/portability tests/tools/test_options.py tests/train/test_step.py \
	$(addprefix tests/checkpoint/,test_resume.py test_ownership.py test_frozen.py) \
	$(addprefix tests/tools/record/,test_checkpoints.py test_faults.py) $(wildcard tests/promises/test_format_*.py)
test-windows: .venv-windows/has-packages
	tests/support/wine.sh -m pytest -p no:cacheprovider --one-process -k "not torchdata" $(WINDOWS_TESTS) $(ARGS)

# The launch and loader tests in macOS's conditions: spawned processes, and no /dev/shm. Not in test-all.
SPAWN_TESTS := tests/portability tests/tools/test_launch.py tests/data/test_loaders.py tests/data/test_seeds.py \
	tests/test_signals.py
test-spawn: .venv/has-tools
	PYTHONPATH="$(CURDIR)/tests/support/like_macos:$$PYTHONPATH" $(BIN)/python -m pytest $(SPAWN_TESTS) $(ARGS)

# `accel verify` and `accel profile` on every planted fault and example. One at a time, since a profile needs the cores.
test-trials: .venv/has-tools
	$(BIN)/python -m pytest tests/end_to_end/trials $(ARGS)

# 100 SIGKILLs at random moments, and every case of a lost host. One at a time, since it prints how long they take.
test-kills: .venv/has-tools
	KILLS=100 $(BIN)/python -m pytest --capture=no --timeout=3600 tests/end_to_end/test_kills.py $(ARGS)

test-all: test test-slow test-cuda test-xla
	$(BIN)/python $(PYTEST) -n 2 tests/end_to_end -m "not trials and not kills" $(ARGS)

bench: .venv/has-rivals
	$(BIN)/python benchmarks/speed.py $(ARGS)

docs: .venv/has-accel
	$(BIN)/python docs/api_page.py

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/has-accel: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) $(TORCH) --editable .
	touch $@

# timm would bring torchvision, which does not load beside a CPU build of torch.
.venv/has-tools: .venv/has-accel
	$(BIN)/python $(INSTALL) $(TORCH) --editable ".[test,libraries,lint]"
	$(BIN)/python $(INSTALL) --no-deps timm
	touch $@

.venv/has-rivals: .venv/has-accel
	$(BIN)/python $(INSTALL) $(TORCH) --editable ".[bench]"
	touch $@

# conda-forge has a CPU build of torch 2.9, a quarter of the size of pip's. libtpu is left out on purpose.
.venv-xla/has-torch:
	rm -rf .venv-xla
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-xla" --override-channels --channel conda-forge \
			python=3.11 "pytorch-cpu=2.9.*" pip; \
	else \
		$(PYTHON) -m venv .venv-xla && .venv-xla/bin/python $(INSTALL) torch==2.9.0; \
	fi
	touch $@

.venv-xla/has-tools: .venv-xla/has-torch pyproject.toml
	.venv-xla/bin/python $(INSTALL) "torch==2.9.*" torch_xla==2.9.0 --editable ".[test]"
	touch $@

CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
FOR_WINDOWS := $(PYTHON) $(INSTALL) --no-compile --target .venv-windows/packages --platform win_amd64 \
	--python-version 3.11 --only-binary :all:

.PHONY: has-wine
has-wine:
	@command -v wine >/dev/null || { echo "make test-windows needs 64-bit Wine. On Debian: apt install wine wine64"; false; }

# PyPI has no Python for Windows, so it comes from conda-forge.
.venv-windows/has-python: | has-wine
	@test -n "$(CONDA)" || { echo "make test-windows needs micromamba, mamba or conda, to fetch Windows' Python"; false; }
	rm -rf .venv-windows
	CONDA_SUBDIR=win-64 $(CONDA) create --quiet --yes --prefix "$(CURDIR)/.venv-windows/python" --override-channels \
		--channel conda-forge python=3.11
	rm -rf .venv-windows/python/lib
	printf '../../../packages\n../../../..\n' >.venv-windows/python/Lib/site-packages/accel.pth
	touch $@

# pip would give torch this host's dependencies, so they are named. Later pydantic and safetensors do not load in Wine 8.
.venv-windows/has-packages: .venv-windows/has-python pyproject.toml | has-wine
	rm -rf .venv-windows/packages
	$(FOR_WINDOWS) --no-deps $(TORCH)
	$(FOR_WINDOWS) --no-warn-conflicts --upgrade jinja2 networkx setuptools sympy typing-extensions cloudpickle filelock \
		fsspec numpy pillow psutil pydantic==2.7.0 PyYAML safetensors==0.4.3 tqdm colorama "hypothesis<6.150" pytest pytest-timeout
	touch $@
