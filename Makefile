PYTHON ?= python3
RUN := $(CURDIR)/.venv/bin/python $(CURDIR)/scripts/loopback.py
# Ray 2.53's metrics exporter reads the environment on a thread while a new worker writes it, which
# now and then crashes the worker (ray-project/ray#61281).
RUN_OLDEST := RAY_enable_open_telemetry=0 $(CURDIR)/.venv-oldest/bin/python $(CURDIR)/scripts/loopback.py
PYTEST := pytest -n 2 --dist worksteal

.PHONY: install install-services demo test test-slow test-services test-oldest lint benchmark

install: .venv/installed

# Most modules are never imported, so only these are compiled ahead, with what they import.
COMPILE := python -c "import matplotlib.figure, mlflow.store.tracking.sqlalchemy_store, ray.rllib.algorithms, scipy.stats, torch._dynamo"

# torch goes first, so that no other package picks a release for it.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --no-compile -c constraints.txt torch
	.venv/bin/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	$(RUN) $(COMPILE)
	touch $@

# conda-forge has the oldest Python, and a torch for it without CUDA's several GB.
.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	micromamba create -q -y -p $(CURDIR)/.venv-oldest -c conda-forge python=3.10 pip pytorch-cpu
	.venv-oldest/bin/pip install -q --no-compile -c constraints-oldest.txt -e ".[onnx,serve,video]" pytest pytest-timeout pytest-xdist hypothesis pettingzoo boto3
	$(RUN_OLDEST) $(COMPILE)
	touch $@

install-services: install
	scripts/install-services

demo: install
	$(RUN) python examples/quickstart.py
	@echo "Compare the runs with: .venv/bin/mlflow ui"

test: install
	$(RUN) $(PYTEST)

test-slow: install
	$(RUN) $(PYTEST) -m slow

test-services: install-services .venv-oldest/installed
	$(RUN) $(PYTEST) -m services tests/services
	$(RUN_OLDEST) pytest -m services tests/services/test_pruning_on_s3.py

test-oldest: .venv-oldest/installed
	$(RUN_OLDEST) $(PYTEST) -m oldest $$(grep -rl mark.oldest tests --include='test_*.py')

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python scripts/check_imports.py

benchmark: install
	$(RUN) python benchmarks/$(NAME).py $(ARGS)
