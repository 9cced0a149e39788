#!/bin/sh
# Regenerates the Python stubs in client/truedraft/v1. Needs the .venv of `make install`.
set -eu
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"

python -m grpc_tools.protoc --proto_path=proto \
    --python_out=client --grpc_python_out=client \
    --mypy_out=quiet:client --mypy_grpc_out=quiet:client \
    proto/truedraft/v1/*.proto
