PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --prefer-binary
TORCH := $(shell grep -o 'torch>=[0-9.]*' pyproject.toml)
OPENMCT := .tools/node_modules/openmct
# A directory's modification time changes when a file is added, and the editable install must then be redone.
SOURCE_DIRECTORIES := $(shell find backtest charts cli config daemon detectors engine systemd -type d ! -name __pycache__)
# Tests and benchmarks start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-brokers test-system lint kernels bench tools clean

demo: .venv/.run
	$(BIN)/midwatch demo $(ARGS)

# There is a pytest worker for each core, so a library's thread pool would only busy-wait.
test: export OMP_NUM_THREADS = 1
test: export OPENBLAS_NUM_THREADS = 1
test: .venv/.test
	$(MAKE) --no-print-directory --jobs 3 --output-sync lint kernels tools
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadscope -m "not slow" $(ARGS)

test-slow: .venv/.test tools
	$(BIN)/pytest -m slow $(ARGS)

# The conformance suite on every broker. It needs micromamba for the conda-forge builds.
test-brokers: .venv/.test .tools/mosquitto/.installed .tools/rabbitmq/.installed
	.ci/install-tools nats-server
	MIDWATCH_TEST_BROKERS="mosquitto mosquitto-2.0.20 rabbitmq nats" \
		$(BIN)/pytest tests/daemon/mqtt/test_conformance.py $(ARGS)
	MOSQUITTO=$(CURDIR)/.tools/mosquitto/sbin/mosquitto \
		$(BIN)/pytest tests/daemon/mqtt/test_grants.py $(ARGS)

# docs/deployment.md under a real systemd, in an emulated guest. It needs a Debian host on x86-64.
test-system: .venv/.test build/system/root.img
	$(BIN)/pytest tests/system --exitfirst --verbose --timeout 3600 $(ARGS)

build/system/root.img: tests/system/build-image
	.ci/install-tools mmdebstrap qemu-system-x86
	$< $(CURDIR)/$(@D)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Otherwise every pytest worker, and every daemon that it starts, would compile the same functions.
kernels: .venv/.test
	$(BIN)/python -c 'from midwatch.daemon.runtime.warm_up import run_kernels; run_kernels()'

bench: .venv/.bench tools
	$(BIN)/python -m benchmarks $(ARGS)

tools: .tools/sparkplug/.installed .tools/openc3/.installed
	.ci/install-tools
	test -d $(OPENMCT) || npm install --silent --no-audit --no-fund --prefix .tools openmct@4.3.1

clean:
	rm -rf .venv .tools build *.egg-info

# Test peers whose requirements conflict with Midwatch's have environments of their own.
.tools/sparkplug/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check 'pysparkplug>=0.6.1'
	touch $@

# Only what its packet parser imports: some of its other requirements do not build on Python 3.15.
.tools/openc3/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-deps \
		openc3==7.4.1 'jsonpath-ng<2' 'valkey<7'
	touch $@

.tools/mosquitto/.installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge mosquitto=2.0.20
	touch $@

.tools/rabbitmq/.installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge rabbitmq-server=4
	touch $@

# PyPI's torch for Linux brings gigabytes of CUDA, so it is taken only where the CPU build's own
# index is out of reach.
.venv/.torch:
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(PIP) '$(TORCH)' --retries 0 --index-url https://download.pytorch.org/whl/cpu \
		|| { echo "The CPU build of torch is out of reach, so taking PyPI's."; $(PIP) '$(TORCH)'; }
	touch $@

.venv/.run: .venv/.torch pyproject.toml $(SOURCE_DIRECTORIES)
	$(PIP) --editable . --config-settings editable_mode=strict
	touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.torch pyproject.toml $(SOURCE_DIRECTORIES)
	$(PIP) --editable '.[$*]' --config-settings editable_mode=strict
	touch $@ .venv/.run
