#!/usr/bin/env bash
# Installs the libraries that groupwise is tested against, each in .venv-NAME, since their requirements clash.
# Usage: scripts/install_peers.sh [trl] [verl] [trinity] [verifiers]    (default: all)
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- trl verl trinity verifiers

install() { ".venv-$peer/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts "$@"; }

# The tests go no further than the trainers' loss functions, so verl and Trinity-RFT get what those import and no more.
install_verl() {
    # shellcheck disable=SC2046
    install $(grep -E '^(torch|datasets|pytest)==' constraints.txt) tensordict==0.10.0 transformers==5.9.0 \
        codetiming hydra-core pandas pillow ray "$@"
    install --no-deps verl==0.9.1
}

for peer in "$@"; do
    [[ $peer =~ ^(trl|verl|trinity|verifiers)$ ]] ||
        { echo "Unknown peer '$peer'. Accepted: trl, verl, trinity, verifiers." >&2; exit 2; }
    [ -x ".venv-$peer/bin/python" ] || "${PYTHON:-python3}" -m venv ".venv-$peer"
    case $peer in
        trl) install --constraint constraints.txt trl==1.16.0 torch transformers peft pillow ;;
        verl)
            install_verl
            install --no-deps liger-kernel==0.8.5 # for the audit. Beside TRL it would be imported, and needs Triton
            ;;
        trinity)
            install_verl tensorboard
            install --no-deps trinity-rft==0.6.0
            ;;
        verifiers)
            # uv, which the tests' own environment has, installs several times faster.
            if [ -x .venv/bin/uv ]; then
                .venv/bin/uv pip install --quiet --python .venv-verifiers/bin/python verifiers==0.4.0
            else
                install verifiers==0.4.0
            fi
            ;;
    esac
    [ "$peer" = verifiers ] || install --no-deps --editable . # its runner needs nothing of groupwise
    touch ".venv-$peer/.ready"
done
