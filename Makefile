# A target first makes .venv with the pinned dependencies, and finds or gets a Redis server.
# gpu-kit and check-gpu make no .venv, and use $(PYTHON) as it is.
# REDIS_SERVER=/path/to/valkey-server runs the tests and the storm on that server.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
WITH_TOOLS := PATH="$$PATH:$(CURDIR)/.tools/redis/bin:$(CURDIR)/.tools/compose/bin:$(CURDIR)/.tools/llama/bin:$(CURDIR)/.tools/rclone/bin"
NEW_ENOUGH_PYTHON = @$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	"jitney needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
export REDIS_SERVER
# The tests start hundreds of processes, which should not each compile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint docs bench bench-peers bench-gpu figures peers llama-native gpu-kit check-gpu plot chaos setup

demo: setup
	$(WITH_TOOLS) "$(BIN)/jitney" demo $(ARGS)

test: setup
	$(WITH_TOOLS) "$(BIN)/pytest" -n 3 --dist loadfile --no-loadscope-reorder --durations 12

# tests/conftest.py gives out these markers. Only to collect tests/models would import torch.
test-quick: setup
	$(WITH_TOOLS) "$(BIN)/pytest" -n 3 --dist loadfile --no-loadscope-reorder --ignore tests/models \
		-m "not (model or storm or failover or install)"

# mypy and import-linter must see the checkout under the name that it installs as.
lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	luacheck --quiet broker
	mkdir -p .tools/src && ln -sfn ../.. .tools/src/jitney
	cd .tools/src && "$(BIN)/mypy" --config-file ../../pyproject.toml \
		$(addprefix -p jitney.,base bridge broker cli client config files gateway models monitoring scheduler testing worker)
	cd .tools/src && "$(BIN)/lint-imports" ../../pyproject.toml

# It renews the generated pages, builds build/site, and fails on a broken link.
docs: .venv/installed
	"$(BIN)/python" scripts/generate_docs.py
	"$(BIN)/python" scripts/build_site.py

# ONLY names the benchmarks, with any options. Their results gather in the file FIGURES.
FIGURES ?= .tools/figures.json
BENCH := $(WITH_TOOLS) "$(BIN)/python" -m benchmarks
WITH_PEERS := engines generation http idle open-loop peers%

bench: setup $(if $(filter $(WITH_PEERS),$(or $(ONLY),engines)),peers)
	$(BENCH) --output "$(FIGURES)" $(ONLY)

bench-peers: setup peers
	$(BENCH) --output "$(FIGURES)" --group peers $(ONLY)

bench-gpu: setup
	$(BENCH) --group gpu $(ARGS)

# This puts what FIGURES has into the tables and pictures of docs/performance.md.
figures: .venv/installed
	$(BENCH) --publish "$(FIGURES)"

plot: setup
	rm -f .tools/plot.json
	$(BENCH) --output .tools/plot.json latency-curve
	$(BENCH) --publish .tools/plot.json >/dev/null

gpu-kit:
	$(NEW_ENOUGH_PYTHON)
	@$(WITH_TOOLS) sh scripts/get-redis.sh
	$(WITH_TOOLS) $(PYTHON) benchmarks/gpu/kit.py build

check-gpu:
	$(NEW_ENOUGH_PYTHON)
	$(WITH_TOOLS) $(PYTHON) benchmarks/gpu/kit.py run -m benchmarks.gpu.check \
		$(if $(DEVICE),--device "$(DEVICE)") $(if $(REPORT),--report "$(REPORT)") $(ARGS)

chaos: setup
	$(WITH_TOOLS) STORM_TASKS=$(or $(TASKS),100000) STORM_FAULTS=$(or $(FAULTS),125) \
		"$(BIN)/pytest" -s --timeout 0 tests/faults/test_storm.py

setup: .venv/installed
	@$(WITH_TOOLS) sh scripts/get-redis.sh

.venv/installed: requirements.txt pyproject.toml
	$(NEW_ENOUGH_PYTHON)
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --requirement requirements.txt --editable .
	touch $@

# llama.cpp's build takes ten minutes, so it is left out if ONLY names nothing that needs it.
peers: .tools/peers/installed $(if $(filter generation llama.cpp% peers,$(or $(ONLY),generation)),llama-native)

.tools/peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .tools/peers
	rm -rf .tools/peers/converted
	.tools/peers/bin/pip install --no-deps --requirement $<
	touch $@

# The benchmarks' llama.cpp, built for this CPU. The tests use the next one, which needs no build.
llama-native: .tools/llama-native/bin/llama-server

.tools/llama-native/bin/llama-server: | .venv/installed
	sh scripts/build-llama.sh "$(BIN)/python" .tools/llama-native

.tools/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/llama" \
		--override-channels --channel conda-forge 'llama.cpp=*=cpu*'
