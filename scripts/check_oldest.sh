#!/usr/bin/env bash
# Runs the tests of `make check` on the oldest torch and transformers that pyproject.toml allows, in .venv-oldest.
set -euo pipefail
cd "$(dirname "$0")/.."

make .venv/.installed-dev
[[ -d .venv-oldest ]] || .venv/bin/uv venv --quiet --python .venv/bin/python .venv-oldest
mapfile -t oldest < <(sed -nE 's/^ *"(torch|transformers)>=([0-9.]+)",$/\1==\2/p' pyproject.toml)
.venv/bin/uv pip install --quiet --python .venv-oldest/bin/python "${oldest[@]}" \
    --editable '.[datasets,judge,math,peft,reasoning-gym,report,trl,vision,xlsx]' hypothesis pytest pytest-xdist torchrl torchvision trl
make quick-tests PYTEST=.venv-oldest/bin/pytest
