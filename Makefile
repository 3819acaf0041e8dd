PYTHON ?= python3
# The torch that the project is developed with. For the latest: make test TORCH=torch
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := $(VENV)/peers
HOSTED := tests/integrations
# Empty packages in place of flash_attn and vllm, without which OpenRLHF does not import.
STAND_INS := PYTHONPATH=$(CURDIR)/$(HOSTED)/stand_ins
# Where `make demo` and `make gpu-check` write.
RUN ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)
RESULTS ?= runs/gpu-check

NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-slow test-all test-integrations test-verl test-torchrl test-trl test-old-hosts lint format wheel bench bench-layer bench-prefixes bench-sampling bench-memory bench-trainer bench-trl bench-grpo bench-episodes bench-tied bench-patch bench-integrations bench-record bench-report gpu-check test-installs clean

demo: $(VENV)/.installed
	$(BIN)/rlhf-ext train --out $(RUN) --steps 20 $(ARGS)

# Two processes of one thread each. Tests of the kernels' threads set their own number.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n 2 --dist worksteal
# Which tests of the adapters run, by their marks.
SIZE := not slow

test: $(VENV)/.test-tools
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.test-tools
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow
	$(MAKE) -j2 --output-sync=target SIZE= test-integrations test-old-hosts

# verl and TorchRL need different releases of tensordict. With -j2, the venvs run side by side.
test-integrations test-old-hosts: export OMP_NUM_THREADS := 1
test-integrations: test-verl test-torchrl test-trl
hosted = $(PEERS)/$(1)/bin/python -m pytest -q -m '$(SIZE)' $(patsubst %,$(HOSTED)/test_%.py,$(2))

test-verl: $(PEERS)/verl/.installed
	$(call hosted,verl,verl verl_patch verl_objectives)
	$(STAND_INS) $(call hosted,verl,openrlhf)

test-torchrl: $(PEERS)/torchrl/.installed
	$(call hosted,torchrl,torchrl torchrl_scans sb3 rsl_rl)

test-trl: $(PEERS)/trl/.installed
	$(call hosted,trl,trl trl_layer trl_grpo trl_steps trl_episodes trl_distillation)

test-old-hosts: $(patsubst %,$(PEERS)/%/.installed,verl torchrl trl) $(PEERS)/releases.installed
	$(call hosted,verl,trl trl_ppo)
	$(call hosted,torchrl,trl trl_layer trl_objectives)
	$(STAND_INS) $(PEERS)/verl/bin/python -m pytest -q $(HOSTED)/test_releases.py
	$(PEERS)/torchrl/bin/python -m pytest -q benchmarks --benchmark-disable

lint: $(VENV)/.lint-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports importlinter.toml --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) && echo "clang-format: no changes"

format: $(VENV)/.lint-tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE)

# For every default architecture. It is built from an sdist, so that nothing stale gets in.
wheel: $(VENV)/.wheel-tools
	rm -rf build/wheel
	$(BIN)/python -m build --no-isolation --outdir build/wheel .
	@$(BIN)/python -m zipfile -l build/wheel/*.whl | grep '/_cuda\..*\.so' >/dev/null || { echo "make wheel needs nvcc"; exit 1; }
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --exclude 'libtorch*.so' --wheel-dir dist build/wheel/*.whl

bench: $(PEERS)/torchrl/.installed
	$(PEERS)/torchrl/bin/python -m pytest -q benchmarks $(ARGS)

bench-layer: $(PEERS)/trl/.installed
	$(PEERS)/trl/bin/python -m benchmarks.output_layer $(ARGS)

bench-prefixes: $(VENV)/.test-tools
	$(BIN)/python -m benchmarks.prefixes $(ARGS)

bench-sampling: $(VENV)/.test-tools
	$(BIN)/python -m benchmarks.sampling $(ARGS)

bench-memory: $(VENV)/.test-tools
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-trainer: $(VENV)/.test-tools
	$(BIN)/python -m benchmarks.trainer $(ARGS)

bench-trl: $(PEERS)/verl/.installed
	$(PEERS)/verl/bin/python -m benchmarks.versus_trl $(ARGS)

bench-grpo: $(PEERS)/trl/.installed
	$(PEERS)/trl/bin/python -m benchmarks.versus_trl --grpo --epochs 1 --batch-size 32 --prompt-tokens 128 --response-tokens 64 $(ARGS)

bench-episodes: $(PEERS)/trl/.installed
	$(PEERS)/trl/bin/python -m benchmarks.episodes $(ARGS)

bench-tied: $(VENV)/.test-tools
	$(BIN)/python -m benchmarks.tied_groups $(ARGS)

bench-patch: $(PEERS)/trl/.installed
	$(PEERS)/trl/bin/python -m benchmarks.trl_patch $(ARGS)

bench-integrations: $(PEERS)/verl/.installed $(PEERS)/torchrl/.installed
	$(STAND_INS) $(PEERS)/verl/bin/python -m benchmarks.hosts verl openrlhf trl $(if $(INTO),--results $(INTO)/hosts-verl-cpu.json)
	$(PEERS)/torchrl/bin/python -m benchmarks.hosts torchrl sb3 rsl_rl $(if $(INTO),--results $(INTO)/hosts-torchrl-cpu.json)

AVX2_ONLY := RLHF_EXT_CPU=avx2 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2

# Replaces the CPU results that the docs show.
bench-record: export CUDA_VISIBLE_DEVICES :=
bench-record:
	$(MAKE) bench ARGS='--results benchmarks/results/speed-cpu.json'
	$(MAKE) bench-layer ARGS='--results benchmarks/results/layer-cpu.json'
	$(MAKE) bench-prefixes ARGS='--results benchmarks/results/prefixes-cpu.json'
	$(MAKE) bench-sampling ARGS='--results benchmarks/results/sampling-cpu.json'
	$(AVX2_ONLY) $(MAKE) bench-sampling ARGS='--cases 4 --results benchmarks/results/sampling-avx2-cpu.json'
	$(MAKE) bench-memory ARGS='--results benchmarks/results/memory-cpu.json'
	$(MAKE) bench-trainer ARGS='--results benchmarks/results/step-cpu.json'
	$(MAKE) bench-trl ARGS='--results benchmarks/results/trl-cpu.json'
	$(MAKE) bench-grpo ARGS='--results benchmarks/results/grpo-cpu.json'
	$(MAKE) bench-episodes ARGS='--results benchmarks/results/episodes-cpu.json'
	$(MAKE) bench-tied ARGS='--results benchmarks/results/tied-cpu.json'
	$(MAKE) bench-patch ARGS='--results benchmarks/results/patch-cpu.json'
	$(MAKE) bench-integrations INTO=benchmarks/results
	$(MAKE) bench-report

bench-report: $(PEERS)/torchrl/.installed
	$(PEERS)/torchrl/bin/python -m benchmarks.report

# With the Python and torch that are already installed: no venv, no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(RESULTS) $(if $(STAGES),--stages $(STAGES)) $(if $(OP),--op $(OP) $(ARGS))

test-installs:
	PYTHON=$(PYTHON) TORCH='$(TORCH)' tests/installs/run.sh

clean:
	rm -rf build dist *.egg-info rlhf_ext/*.so rlhf_ext/_cuda.json $(VENV)/.installed

$(VENV)/.build-tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q '$(TORCH)' 'setuptools>=70.1' 'pybind11>=2.13' 'ninja>=1.11'
	touch $@

# Without isolation, which would download a second torch just for its headers. Only this machine's
# GPUs are compiled for: tests/test_nvcc.py compiles the others.
INSTALL := TORCH_CUDA_ARCH_LIST='$(or $(TORCH_CUDA_ARCH_LIST),native)' $(BIN)/pip install -q --no-build-isolation -e

$(VENV)/.installed: $(VENV)/.build-tools pyproject.toml setup.py $(wildcard build_tools/*.py) $(filter csrc/%,$(NATIVE))
	@echo "Compiling the kernels: a minute or two the first time."
	$(INSTALL) '.[feedback]'
	$(BIN)/rlhf-ext info
	touch $@

$(PEERS)/%/.installed: requirements/%.txt scripts/peer_venv.sh | $(VENV)/.test-tools
	scripts/peer_venv.sh $(VENV) $*
	touch $@

# Each in a folder of its own, which a test puts before the tested release.
$(PEERS)/releases.installed: requirements/releases.txt | $(VENV)/.test-tools
	rm -rf $(PEERS)/releases
	grep '^[a-z]' $< | xargs -P 2 -I {} $(BIN)/pip install -q --no-deps --no-compile --target $(PEERS)/releases/{} {}
	touch $@

# Or make would delete these marks as intermediate files.
.SECONDARY:

$(VENV)/.wheel-tools: $(VENV)/.build-tools
	$(BIN)/pip install -q auditwheel build patchelf
	touch $@

$(VENV)/.%-tools: $(VENV)/.installed
	$(INSTALL) '.[$*]'
	touch $@

# Both at once, as CI wants them.
$(VENV)/.all-tools: $(VENV)/.build-tools
	$(INSTALL) '.[test,lint]'
	touch $(VENV)/.installed $(VENV)/.test-tools $(VENV)/.lint-tools $@
