PYTHON ?= python3
VENV := .venv
OLDEST := .venv-oldest
NEWEST := .venv-newest
TITAN := $(VENV)/torchtitan-0.4
# One process a core: the tests are many and small, and several start ranks of their own.
PYTEST := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $$python -m pytest -n auto --maxprocesses 8 --dist worksteal
ON_THE_MOCK := CUDA_VISIBLE_DEVICES=0,1 $$python -m tests.cuda.mock env $(PYTEST) tests/cuda
LATER := (slow or long or audit)
ELSEWHERE := (pretrained or gpu or hosts)
TITAN_04 := torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2
VERSIONS := -m "versions and not slow" $$(grep -rl 'mark.versions' tests --include='test_*.py')
CPP := lowering/cpu/csrc/kernels.cpp bench/limits.cpp tests/lowering/cpu/emulated.cpp
TIDY_ISA := $(if $(filter x86_64,$(shell uname -m)),-march=cooperlake)

.PHONY: demo test test-slow test-oldest test-cuda test-newest test-gpu gpu-report test-pretrained test-hosts lint bench

demo: $(VENV)/.package
	$(VENV)/bin/python -m ep_ops train --ep $$($(VENV)/bin/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

test: $(VENV)/.tools
	python=$(VENV)/bin/python; $(PYTEST) -m "not $(LATER) and not $(ELSEWHERE)"

# With QUICK_TOO=1 it runs the quick tests as well, in the same workers, which then start and warm up only once.
test-slow: $(VENV)/.tools $(TITAN)
	python=$(VENV)/bin/python; $(PYTEST) -m "$(if $(QUICK_TOO),,$(LATER) and )not $(ELSEWHERE)"
	PYTHONPATH=$(TITAN) $(VENV)/bin/python -m pytest tests/test_public_api.py tests/ep_ops/integrations/torchtitan --ignore-glob '*/test_trainer.py'

test-oldest: $(OLDEST)/.tools
	python=$(OLDEST)/bin/python; $(PYTEST) $(VERSIONS)

# torch's CUDA build over a mock driver, with two GPUs. It proves nothing about values.
test-cuda: $(OLDEST)/.tools
	python=$(OLDEST)/bin/python; $(ON_THE_MOCK)

test-newest:
	test -x $(NEWEST)/bin/python || $(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade -r requirements/newest.txt
	$(NEWEST)/bin/python -m pip install --quiet --no-deps $(TITAN_04) -e .
	$(NEWEST)/bin/python -c 'import torch; print("torch", torch.__version__)'
	python=$(NEWEST)/bin/python; $(PYTEST) -m "not $(ELSEWHERE)"
	python=$(NEWEST)/bin/python; $(ON_THE_MOCK)

# On the machine's own torch, which fits its driver. The caching allocator would hide an overrun from the sanitizer.
test-gpu:
	$(PYTHON) -m ep_ops check --device cuda
	$(PYTHON) -m pytest -m gpu tests/gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(PYTHON) -m ep_ops check --device cuda

# Likewise. Pass options as in: make gpu-report ARGS="--only kernels layer"
gpu-report:
	$(PYTHON) -m bench.gpu_report $(ARGS)

test-pretrained: $(VENV)/.tools
	$(VENV)/bin/python -m pytest -m pretrained -s tests/ep_ops/integrations

# As root: it makes network namespaces. One test at a time, since each starts up to four ranks.
test-hosts: $(VENV)/.tools
	$(VENV)/bin/python -m pytest -m hosts tests/hosts

lint: $(VENV)/.tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	clang-format --dry-run --Werror $(CPP) lowering/cpu/csrc/*.h tests/cuda/mock/*.h
	clang-tidy --quiet $(CPP) -- -std=c++17 -Ilowering/cpu/csrc $(TIDY_ISA)

bench: $(VENV)/.tools
	$(VENV)/bin/python -m bench

$(VENV)/.package: pyproject.toml requirements/torch.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -r requirements/torch.txt -e .
	touch $@

$(VENV)/.tools: $(VENV)/.package requirements/dev.txt requirements/test.txt
	$(VENV)/bin/python -m pip install --quiet -r requirements/dev.txt
	$(VENV)/bin/python -m pip install --quiet --no-deps torchtitan==0.3.0
	touch $@

$(TITAN): | $(VENV)/.tools
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $@ $(TITAN_04)

$(OLDEST)/.tools: requirements/oldest.txt requirements/test.txt
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet -r requirements/oldest.txt
	touch $@
