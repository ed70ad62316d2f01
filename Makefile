# Each target sets up what it needs: Debian packages, .venv and the build.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install -q --disable-pip-version-check
BUILD := build/dev
BUILD_PACKAGES := g++ cmake ninja-build python3-dev python3-venv liburing-dev nlohmann-json3-dev \
                  libxxhash-dev libhiredis-dev libssl-dev libgtest-dev libgmock-dev
SMALL_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CHATS ?= $(firstword $(wildcard ../shared/data/finetune/openai_messages_train.jsonl) examples/tickets.jsonl)
EDGES ?= ../shared/data/graphs/fb15k237/edges.csv
TRACE ?= ../shared/data/traces/conversation_trace.jsonl
SPEECH ?= ../shared/data/speech
PHOTO ?= ../shared/data/images/chelsea.png
DEMO_QUESTION := "The page said 49 dollars, but you took 490 from my card." \
                 --system "Triage the ticket." --max-tokens 60
LLVM ?= 22
CPP_FILES = $(shell find src tests benchmarks -name '*.cpp' -o -name '*.cu' -o -name '*.h')
COMMA := ,
# Idle OpenMP threads would spin on the core that the other process needs.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal \
         $(PYTEST_FLAGS)

# The tests start Python hundreds of times, and each start would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build demo test test-fast sanitize sanitizers lint format soak fuzz clean \
        bench bench-training bench-serving bench-budgets bench-kernels bench-overlap bench-data bench-quality \
        bench-batch bench-weights bench-families bench-experts bench-tables bench-graphs bench-cluster bench-merging \
        bench-speculation bench-whisper bench-vlm bench-osum

.venv/.made:
	scripts/need-packages $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv
	@# rouge-score comes as source, and older setuptools cannot make a wheel by itself.
	$(INSTALL) 'scikit-build-core>=0.11' 'setuptools>=70.1' torch==2.11.0
	touch $@

.venv/.references: requirements-dev.txt .venv/.made
	@# Most of their thousands of modules are never imported.
	$(INSTALL) --no-compile -r $<
	touch $@

# An editable install: Python changes apply at once, C++ changes after `make build`.
$(BUILD)/.installed: pyproject.toml .venv/.made
	@echo "Compiling the engine. This takes a few minutes."
	$(INSTALL) --no-build-isolation -e . \
	  -C build-dir=$(BUILD) -C cmake.define.HEADRACE_TESTS=ON
	touch $@

build: $(BUILD)/.installed
	cmake --build $(BUILD) --target _engine
	cmake --install $(BUILD) --prefix "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')" >/dev/null

demo: build
	rm -rf runs/demo
	@echo "Before tuning:"
	@$(BIN)/headrace generate $(SMALL_MODEL) $(DEMO_QUESTION)
	$(BIN)/headrace train $(SMALL_MODEL) examples/tickets.jsonl --out runs/demo \
	  --eval-data examples/tickets_held_out.jsonl --ram 1280MiB --batch-tokens 512 --lr 1e-4
	@echo "After tuning:"
	@$(BIN)/headrace generate runs/demo/model $(DEMO_QUESTION)

test: build .venv/.references
	scripts/need-packages redis-server
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --parallel 2 --output-on-failure
	$(PYTEST)

test-fast: build .venv/.references
	scripts/need-packages redis-server
	cmake --build $(BUILD) --target fast_tests
	ctest --test-dir $(BUILD) --parallel 2 --output-on-failure --label-regex fast
	$(PYTEST) tests/python/fast

# The C++ tests under each sanitizer. Kernels take long to compile, so ThreadSanitizer gets one build of
# them, and AddressSanitizer those vector builds that this CPU runs.
sanitize: sanitize-thread sanitize-address,undefined

CPU_HAS = $(shell grep -qw $(1) /proc/cpuinfo && echo '$(2)')
SETS_thread = $(or $(call CPU_HAS,avx2,avx2),portable)
SETS_address-undefined = $(SETS_thread)$(call CPU_HAS,avx512bw,;avx512)$(call CPU_HAS,avx512_bf16,;avx512_bf16)

# Clang compiles them in half of GCC's time.
sanitizers: .venv/.made
	scripts/need-packages clang-$(LLVM) libclang-rt-$(LLVM)-dev redis-server

sanitized-%: sanitizers
	cmake -S . -B build/$(subst $(COMMA),-,$*) -G Ninja -DHEADRACE_TESTS=ON -DHEADRACE_SANITIZE=$* \
	  '-DHEADRACE_INSTRUCTION_SETS=$(SETS_$(subst $(COMMA),-,$*))' -DCMAKE_CXX_COMPILER=clang++-$(LLVM) \
	  -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python >/dev/null
	cmake --build build/$(subst $(COMMA),-,$*)

sanitize-%: sanitized-%
	@# The sanitizers of older compilers crash under the address randomisation of newer kernels.
	$$(setarch -R true 2>/dev/null && echo setarch -R) \
	  ctest --test-dir build/$(subst $(COMMA),-,$*) --parallel 2 --output-on-failure

lint: $(BUILD)/.installed .venv/.references
	scripts/need-packages clang-format-$(LLVM) clang-tidy-$(LLVM)
	@clang-format-$(LLVM) --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py clang-tidy-$(LLVM) $(BUILD)

format: .venv/.references
	scripts/need-packages clang-format-$(LLVM)
	@clang-format-$(LLVM) -i $(CPP_FILES)
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

bench: bench-training bench-serving

bench-training: build .venv/.references
	$(BIN)/python benchmarks/compare.py --chats $(CHATS) $(BENCH_FLAGS)

bench-serving: build .venv/.references
	cmake --build $(BUILD) --target bandwidth_bench
	$(BIN)/python benchmarks/serving.py $(BENCH_FLAGS)
	$(if $(BENCH_FLAGS),,$(BIN)/python benchmarks/speculation.py)

bench-speculation: build .venv/.references
	cmake --build $(BUILD) --target bandwidth_bench
	$(BIN)/python benchmarks/speculation.py $(BENCH_FLAGS)

soak: build
	$(BIN)/python benchmarks/soak.py $(BENCH_FLAGS)

fuzz: build .venv/.references
	$(BIN)/python benchmarks/fuzz.py --count 100000 $(BENCH_FLAGS)

bench-merging: build .venv/.references
	$(BIN)/python benchmarks/merging.py runs/merging $(BENCH_FLAGS)

bench-budgets: build .venv/.references
	$(BIN)/python benchmarks/budgets.py $(BENCH_FLAGS)

bench-data: build .venv/.references
	$(BIN)/python benchmarks/data.py $(BENCH_FLAGS)

bench-quality: build
	$(BIN)/python benchmarks/quality.py $(BENCH_FLAGS)

bench-weights bench-families: bench-%: build .venv/.references
	cmake --build $(BUILD) --target bandwidth_bench
	$(BIN)/python benchmarks/$*.py $(BENCH_FLAGS)

bench-batch bench-experts: bench-%: build .venv/.references
	$(BIN)/python benchmarks/$*.py $(BENCH_FLAGS)

bench-tables: build .venv/.references
	scripts/need-packages fio
	$(BIN)/python benchmarks/tables.py $(BENCH_FLAGS)

bench-cluster: build .venv/.references
	$(BIN)/python benchmarks/cluster.py $(TRACE) $(BENCH_FLAGS)

bench-graphs: build .venv/.references
	$(BIN)/python benchmarks/graphs.py $(EDGES) $(BENCH_FLAGS)

bench-whisper: build .venv/.references
	$(BIN)/python benchmarks/media/whisper.py $(SPEECH) $(BENCH_FLAGS)

bench-vlm: build .venv/.references
	$(BIN)/python benchmarks/media/vlm.py $(PHOTO) $(BENCH_FLAGS)

bench-osum: build .venv/.references
	$(BIN)/python benchmarks/media/osum.py $(SPEECH)/an4.tar.xz runs/osum $(BENCH_FLAGS)

bench-kernels: build
	cmake --build $(BUILD) --target kernels_bench
	$(BUILD)/benchmarks/kernels_bench

bench-overlap: build
	cmake --build $(BUILD) --target overlap_bench
	$(BUILD)/benchmarks/overlap_bench python/headrace/hardware $(BUILD)

clean:
	rm -rf build
