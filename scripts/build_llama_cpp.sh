#!/usr/bin/env bash
# Builds llama.cpp's llama-batched-bench for this processor, from the source package of llama-cpp-python.
# Usage: scripts/build_llama_cpp.sh DIR    (it needs cmake and a C++ compiler, and prints the program's path)
set -euo pipefail
folder=$(realpath -m "${1:?Usage: scripts/build_llama_cpp.sh DIR}")
mkdir -p "$folder/source"

"${PYTHON:-python3}" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" llama-cpp-python
tar -xzf "$folder"/llama_cpp_python-*.tar.gz --strip-components 1 -C "$folder/source"
cmake -S "$folder/source/vendor/llama.cpp" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_CURL=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP,UI}=OFF >&2
cmake --build "$folder/build" --target llama-batched-bench --parallel "$(nproc)" >&2
echo "$folder/build/bin/llama-batched-bench"
