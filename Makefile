PYTHON ?= python3
LOWEST ?= build/lowest
BIN := .venv/bin
GPU_PYTHON ?= $(BIN)/python
REPORT ?= build/gpu.md
PRETEND ?= -m gpu -k 'not general_path_matches and (not network_matches or trained and float16 and not bfloat16)'
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile
PROTOC := $(BIN)/python -m grpc_tools.protoc -Izoracle/protos=protos zoracle/protos/oracle.proto zoracle/protos/private.proto zoracle/protos/open_inference.proto
GENERATED := oracle_pb2.py oracle_pb2.pyi oracle_pb2_grpc.py private_pb2.py private_pb2.pyi private_pb2_grpc.py open_inference_pb2.py open_inference_pb2.pyi

.PHONY: demo test pytest pretend gpu lowest installs reference lint protos generate

demo: .venv/installed
	$(BIN)/zoracle demo

test: lint pytest pretend

pytest: .venv/installed
	$(BIN)/$(PYTEST)

# The CUDA branches, on a pretend device. PRETEND=tests runs the whole suite there.
pretend: .venv/installed
	$(BIN)/$(PYTEST) --pretend-cuda $(PRETEND)

# A real GPU's tests and figures, within 9 minutes. Another GPU_PYTHON must have zoracle and pytest already.
gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed)
	$(GPU_PYTHON) .ci/gpu.py $(REPORT) $(GPU_OPTIONS)

# The tests again, in the venv LOWEST, with every dependency at the lowest version that pyproject.toml allows.
lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python .ci/floors.py > $(LOWEST)/floors.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/floors.txt --editable '.[dev]'
	$(LOWEST)/bin/$(PYTEST)

# The demos, from a wheel and from a git URL. BORROW=.venv takes the dependencies from there, and installs none.
installs: .venv/installed
	PYTHON=$(PYTHON) .ci/installs $(BORROW)

reference: .venv/installed
	$(BIN)/python .ci/reference.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@# pip would compile on one core, and every package's tests too. Some files are for a newer Python, and fail.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@

# mypy and import-linter cannot see through the editable install, so they read a plain copy.
lint: generate
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for file in $(GENERATED); do cmp protos/$$file build/generated/zoracle/protos/$$file || exit 1; done
	rm -rf build/lib build/copy
	$(BIN)/pip install --quiet --no-deps --target build/copy .
	cd build/copy && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p zoracle
	cd build/copy && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

generate: .venv/installed
	mkdir -p build/generated
	$(PROTOC) --python_out=build/generated --pyi_out=build/generated --grpc_python_out=build/generated

protos: generate
	cp $(addprefix build/generated/zoracle/protos/,$(GENERATED)) protos/
