PYTHON ?= python3
UV := .tools/bin/uv
PYTHONS := $(shell sed -n 's/.*"Programming Language :: Python :: \(3\.[0-9]*\)".*/\1/p' pyproject.toml)

.PHONY: demo test test-long test-servers test-arm64 gpu lint bench package lock wheels

demo: .venv/.ready
	.venv/bin/vlmbatch caption sample_data

# Without bytecode, each process that a test starts would compile the package again.
PYTEST := PYTHONDONTWRITEBYTECODE= .venv-dev/bin/pytest -n 2 --dist loadgroup --no-loadscope-reorder

# A worker's idle threads would spin on the other worker's core.
test: .venv-dev/.ready
	OMP_NUM_THREADS=1 $(PYTEST) -m 'not long' $(ARGS)

test-long: .venv-dev/.ready
	$(PYTEST) -m long $(ARGS)

# Starts llama-server and `transformers serve` on loopback. It needs micromamba, to install the first.
test-servers: .venv-dev/.ready .tools/servers/.ready
	.venv-dev/bin/pytest tests/server/real_servers.py $(ARGS)

# The model tests use the GPU where MLX has one. Its CUDA build must be installed after its CPU build.
gpu: .venv-dev/.ready
	if command -v nvidia-smi; then $(UV) pip install -q --python .venv-dev -c requirements/dev.lock 'mlx[cuda]'; fi
	.venv-dev/bin/python -c 'from vlmbatch.models import devices; devices.pick("gpu")'
	.venv-dev/bin/pytest tests/engine tests/models $(ARGS)
	model=$$(PYTHONPATH=tests .venv-dev/bin/python -m models.gpu.qwen_2b .tools/qwen-2b-random) \
		&& .venv-dev/bin/vlmbatch doctor --check -m "$$model"

# Needs qemu-user and mmdebstrap. MIRROR may name a Debian mirror, or a file of apt sources.
test-arm64: .arm64/.ready
	PYTHONPATH=src:.arm64/packages VLMBATCH_CACHE_HOME=.arm64/cache QEMU_LD_PREFIX=.arm64/root QEMU_CPU=max,sve=off \
		qemu-aarch64 .arm64/root/usr/bin/python3.11 -m pytest --noconftest tests/kernels tests/test_cache.py -k "not second_process" $(ARGS)

lint: .venv-dev/.ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

bench: .venv/.ready .venv-dev/.ready .venv-openvino/.ready
	.venv-dev/bin/python -m benchmarks.captions --python .venv/bin/python $(ARGS)
	.venv-dev/bin/python -m benchmarks.long_output --python .venv/bin/python $(ARGS)
	.venv-dev/bin/python -m benchmarks.specialists --python .venv/bin/python $(ARGS)
	.venv-dev/bin/python -m benchmarks.start_up --python .venv/bin/python
	.venv-dev/bin/python -m benchmarks.matmul_peak
	.venv-dev/bin/python -m benchmarks.decode_step
	.venv-dev/bin/python -m benchmarks.workloads

package: .venv-dev/.ready
	$(UV) build -q --clear
	.venv-dev/bin/twine check --strict dist/*

lock: $(UV)
	$(UV) pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml -o requirements/run.lock
	$(UV) pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev -c requirements/run.lock -o requirements/dev.lock
	$(MAKE) wheels

# Fails if the oldest macOS would have to build a package, from the lock or from the newest releases.
# pip takes the newest release even if that has no wheel, so the first step is free to do the same.
wheels: $(UV)
	for python in $(PYTHONS); do for wanted in requirements/run.lock pyproject.toml; do \
		resolve="env MACOSX_DEPLOYMENT_TARGET=14.0 $(UV) pip compile --no-header --no-annotate \
			--no-python-downloads --python-platform aarch64-apple-darwin --python-version $$python"; \
		pins=$$($$resolve --no-config $$wanted) && echo "$$pins" | $$resolve -q --only-binary :all: - >/dev/null \
			|| { echo "$$wanted needs more than wheels on macOS 14 with Python $$python." >&2; exit 1; }; \
	done; done

# Debian ships Python without ensurepip, so fall back on the system's own pip.
$(UV):
	$(PYTHON) -m venv .tools && .tools/bin/pip install -q uv \
		|| { rm -rf .tools && $(PYTHON) -m pip install -q --target .tools uv; }

.venv/.ready: requirements/run.lock pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) .venv
	$(UV) pip install -q --compile-bytecode --python .venv -r requirements/run.lock -e .
	touch $@

.arm64/.ready: requirements/dev.lock | $(UV)
	rm -rf .arm64 && mkdir .arm64
	mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3.11,libstdc++6 bookworm .arm64/root $(MIRROR)
	$(UV) pip install -q --target .arm64/packages --python-version 3.11 --python-platform aarch64-manylinux_2_36 \
		-c requirements/dev.lock llvmlite "mlx[cpu]" numpy platformdirs psutil pyarrow pytest xxhash
	touch $@

# torch goes in through pip, which honours a machine's own source of CPU builds.
# The readers get a folder of their own, or transformers would import their torchvision.
.venv-dev/.ready: requirements/dev.lock requirements/peers.lock requirements/readers.lock pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --seed --python $(PYTHON) .venv-dev
	$(UV) pip install -q --compile-bytecode --python .venv-dev -r requirements/dev.lock -e .
	.venv-dev/bin/pip install -q -r requirements/peers.lock
	$(UV) pip install -q --python .venv-dev --no-deps --target .venv-dev/readers -r requirements/readers.lock
	touch $@

.tools/servers/.ready: requirements/servers.lock .venv-dev/.ready
	@command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 1; }
	micromamba create -y -q -p "$(CURDIR)/.tools/servers/llama" --override-channels -c conda-forge llama.cpp
	$(UV) pip install -q --python .venv-dev --no-deps --target .tools/servers/packages -r requirements/servers.lock
	touch $@

# OpenVINO's exporter needs an older transformers than vlmbatch does.
.venv-openvino/.ready: requirements/openvino.lock requirements/peers.lock | $(UV)
	$(UV) venv -q --allow-existing --seed --python $(PYTHON) .venv-openvino
	.venv-openvino/bin/pip install -q -r requirements/peers.lock
	$(UV) pip install -q --python .venv-openvino -r requirements/openvino.lock -r requirements/peers.lock
	touch $@
