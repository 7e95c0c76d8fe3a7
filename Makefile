PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A strict editable install links each file, so it is repeated when a folder's list of files changes.
FOLDERS := $(shell find cache cluster dataset deploy -type d ! -name __pycache__)
TOKENIZER := distilbert/distilbert-base-uncased

.PHONY: demo test lint docs bench bench-report bench-memory bench-methods bench-mixing bench-scale clean

demo: $(VENV)/package
	$(BIN)/python examples/demo.py

test: $(VENV)/test $(VENV)/package
	tools/offline $(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/lint $(VENV)/package
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p oncemap
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/package
	$(BIN)/python tools/api_reference.py

bench: $(VENV)/bench $(VENV)/package
	$(BIN)/python -c "import transformers; transformers.AutoTokenizer.from_pretrained('$(TOKENIZER)')"
	tools/offline $(BIN)/python -m benchmarks $(ARGS)

bench-report: $(VENV)/bench $(VENV)/package
	$(BIN)/python -m benchmarks.report --chart docs/speed.svg $(ARGS)

bench-mixing: $(VENV)/package
	$(BIN)/python -m benchmarks.mixing

bench-scale: $(VENV)/package
	tools/offline $(BIN)/python -m benchmarks.scale blocks $(ARGS)
	tools/offline $(BIN)/python -m benchmarks.scale workers
	$(BIN)/python -m benchmarks.scale data

bench-memory: $(VENV)/package
	$(BIN)/python -m benchmarks.memory

bench-methods: $(VENV)/bench $(VENV)/package
	tools/offline $(BIN)/python -m benchmarks.methods $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/package: pyproject.toml $(FOLDERS) | $(BIN)/python
	$(BIN)/pip install -q -e . --config-settings editable_mode=strict
	$(BIN)/python -m compileall -q build/__editable__*  # as pip does for any other install
	touch $@

$(VENV)/test $(VENV)/lint $(VENV)/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$(@F)]" --config-settings editable_mode=strict
	touch $@
