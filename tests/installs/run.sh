#!/usr/bin/env bash
# Installs the committed tree by every route, then runs one wheel under several releases of torch
# and builds against each.
# It downloads CUDA builds of torch, several GB each, and needs nvcc.
set -euo pipefail

repo=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$repo" source

new_venv() { # name, requirements...
  "${PYTHON:-python3}" -m venv "$1"
  "$1/bin/pip" install -q --no-compile "${@:2}"
}

try() { # venv, cuda or no-cuda, arguments of pip install...
  echo "== $1: pip install ${*:3}"
  "$1/bin/pip" install -q --force-reinstall --no-deps --no-cache-dir "${@:3}"
  "$1/bin/python" source/tests/installs/smoke.py "$2"
  "$1/bin/rlhf-ext" --version
}

new_venv base "${TORCH:-torch}" numpy build ninja pybind11 "setuptools>=70.1"
base/bin/python -m build --no-isolation --outdir dist source >build.log

try base cuda dist/*.whl
export TORCH_CUDA_ARCH_LIST=9.0 # The remaining builds need not repeat every architecture.
try base cuda ./source
try base cuda --no-build-isolation "git+file://$work/source"
CUDA_HOME=$work/none try base no-cuda --no-build-isolation ./source
CUDA_HOME=$work/none try base no-cuda dist/*.tar.gz

# The tests without the package's source beside them, so that they get the wheel.
mkdir suite
cp -r source/tests source/build_tools source/pyproject.toml suite
for version in ${TORCH_VERSIONS:-2.10.0 2.11.0 2.14.1}; do
  new_venv "torch-$version" "torch==$version" numpy pytest ninja pybind11 "setuptools>=70.1"
  try "torch-$version" cuda dist/*.whl
  (cd suite && "../torch-$version/bin/python" -m pytest -q -k "not emulated" \
    tests/ops tests/test_bad_arguments.py tests/test_autograd.py tests/test_compile.py)
  try "torch-$version" cuda --no-build-isolation ./source
  rm -rf "torch-$version"
done
