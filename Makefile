# Each target sets up what it needs: Debian packages, .venv and the build.
PYTHON ?= python3
BIN := .venv/bin
BUILD := build/dev
BUILD_PACKAGES := g++ cmake ninja-build python3-dev python3-venv liburing-dev nlohmann-json3-dev \
                  libgtest-dev libgmock-dev
SMALL_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: build demo test sanitize lint format bench clean

.venv/.made:
	scripts/need-packages $(BUILD_PACKAGES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --disable-pip-version-check 'scikit-build-core>=0.11' torch==2.11.0
	touch $@

.venv/.references: requirements-dev.txt .venv/.made
	$(BIN)/pip install -q --disable-pip-version-check -r $<
	touch $@

# An editable install: Python changes apply at once, C++ changes after `make build`.
$(BUILD)/.installed: pyproject.toml .venv/.made
	$(BIN)/pip install -q --disable-pip-version-check --no-build-isolation -e . \
	  -C build-dir=$(BUILD) -C cmake.define.HEADRACE_TESTS=ON
	touch $@

build: $(BUILD)/.installed
	cmake --build $(BUILD) --target _engine
	cmake --install $(BUILD) --prefix "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')" >/dev/null
