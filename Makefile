PYTHON ?= python3
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -Izoracle/protos=protos zoracle/protos/oracle.proto zoracle/protos/private.proto zoracle/protos/open_inference.proto
GENERATED := oracle_pb2.py oracle_pb2.pyi oracle_pb2_grpc.py private_pb2.py private_pb2.pyi private_pb2_grpc.py open_inference_pb2.py open_inference_pb2.pyi

.PHONY: demo test lint protos generate

demo: .venv/installed
	$(BIN)/zoracle demo

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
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
