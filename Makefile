# Every target sets up what it needs under .venv/ and build/. None needs root.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)
# Without cached bytecode each of the many Python processes takes several times as long to start.
unexport PYTHONDONTWRITEBYTECODE
PYTEST_FLAGS ?= -n 3 --dist loadgroup

# The type stub generator also writes empty files for protos that hold no service.
generate-python = buf generate --output $(1) && \
  find $(1)/clients/python -name '*_pb2_grpc.pyi' ! -name '*_service_pb2_grpc.pyi' -delete
api-reference = buf build -o - | python scripts/generate_api_reference.py

.PHONY: setup demo test lint lint-python lint-protos format generate pin clean
.DEFAULT_GOAL := setup

setup: $(VENV)/installed

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(VENV)/installed: pyproject.toml requirements/dev.txt | $(BIN)/uv
	uv pip install --quiet --python $(BIN)/python --requirement requirements/dev.txt --editable .
	touch $@

demo: setup
	python examples/demo.py

test: setup
	pytest $(PYTEST_FLAGS)

lint: lint-python lint-protos

lint-python: setup
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache

lint-protos: setup
	buf lint
	buf format --diff --exit-code
	rm -rf build/stubs
	$(call generate-python,build/stubs)
	diff -r -x __pycache__ -x __init__.py build/stubs/clients/python/sandyard/v1 clients/python/sandyard/v1
	$(api-reference) | diff docs/api.md -

format: setup
	ruff check --fix-only --quiet .
	ruff format --quiet .
	buf format --write

generate: setup
	$(call generate-python,.)
	$(api-reference) >docs/api.md

pin: | $(BIN)/uv
	uv pip compile --quiet --no-header --no-annotate --universal --python-version 3.11 \
	  --extra kubernetes --extra otel --group dev pyproject.toml --output-file requirements/dev.txt

clean:
	rm -rf $(VENV) build dist

include $(wildcard make/*.mk)
