PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint types pyre mypy shapes bench fuzz reference zoo test-versions test-install

demo: .venv/.ready-for-demo
	$(BIN)/python examples/dqn.py

test: .venv/.ready
	$(MAKE) --jobs 2 lint types shapes
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: pyre mypy

pyre: .venv/.ready
	PATH="$(CURDIR)/$(BIN):$$PATH" pyre --noninteractive check

mypy: .venv/.ready
	$(BIN)/mypy

shapes: .venv/.ready
	$(BIN)/tensorlike check --strict --timeout 60 examples

bench: .venv/.ready
	for benchmark in tools/bench_*.py; do echo "$$benchmark"; $(BIN)/python "$$benchmark" || exit; done

# Generated programs against eager, then shape text and schema files. See docs/fuzzing.md.
fuzz: .venv/.ready
	$(BIN)/python -m tools.fuzz.programs $(PROGRAMS)
	$(BIN)/python tools/fuzz/grammar.py
	$(BIN)/python tools/fuzz/schemas.py

# Writes docs/reference.md from the docstrings.
reference: .venv/.ready
	$(BIN)/python tools/make_reference.py

# Real models held against eager. Two of them are downloaded.
zoo: .venv-zoo/.ready
	.venv-zoo/bin/python tools/zoo.py
	.venv-zoo/bin/python tools/zoo_onnx.py

# The suite on the oldest Python with the oldest torch, and on the newest of both with torchvision.
test-versions: .venv-oldest/.ready .venv-newest/.ready
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal --ignore tests/typing
	.venv-newest/bin/python -m pytest -n 2 --dist worksteal --ignore tests/typing

test-install:
	PYTHON=$(PYTHON) tools/check_install.sh

# The demo installs only what it imports. The tests add to the same environment, so torch is installed once.
.venv/.ready-for-demo: setup.cfg constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[demo]'
	touch $@

.venv/.ready: setup.cfg constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@ .venv/.ready-for-demo

.venv-zoo/.ready: setup.cfg
	test -d .venv-zoo || $(PYTHON) -m venv .venv-zoo
	.venv-zoo/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 \
		sb3-contrib stable-baselines3 timm torchrl transformers --editable '.[test]'
	touch $@

# conda-forge supplies both the interpreter and a CPU build of torch.
.venv-oldest/.ready: setup.cfg
	test -d .venv-oldest || micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-oldest" \
		--channel conda-forge python=3.10 pytorch-cpu=2.9.1 pip
	.venv-oldest/bin/python -m pip install --quiet torch==2.9.1 --editable '.[test]'
	touch $@

.venv-newest/.ready: setup.cfg
	test -d .venv-newest || micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-newest" \
		--channel conda-forge python=3.14 pip
	.venv-newest/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable '.[test]'
	touch $@
