# `make demo` and `make test` need only Python 3.11 or later and a C compiler. Each makes its own environment.

PYTHON ?= python3
BUILD_INPUTS := pyproject.toml setup.py $(shell find delegates/cpu/native -name '*.[ch]')
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test schema clean

demo: .venv-demo/installed
	PATH="$(CURDIR)/.venv-demo/bin:$$PATH" sh examples/demo.sh build/demo

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest -q -n auto --dist worksteal

# After a change to model.fbs. It needs flatc 25 or later, which conda-forge has.
schema:
	flatc --python --gen-onefile -o schema/generated schema/model.fbs

clean:
	rm -rf .venv .venv-demo build dist delegates/cpu/*.so

.venv/installed: WANTED := --group dev -e '.[onnx,tflite,coreml,speech]'
.venv-demo/installed: WANTED := --group demo -e '.[tflite,text]'
.venv/installed .venv-demo/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q 'pip>=25.1'
	$(@D)/bin/python -m pip install -q $(WANTED)
	touch $@
