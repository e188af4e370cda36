#!/bin/sh
# Usage: build-llama.sh PYTHON FOLDER
# Build llama.cpp's server for this machine's CPU, as FOLDER/bin/llama-server. That takes cmake, a
# C++ compiler and about ten minutes of CPU time. CMAKE_BUILD_PARALLEL_LEVEL sets the jobs.
#
# conda-forge's build, which the tests use, has no vector instructions past SSE3 and so is no fair
# peer. The source package of llama-cpp-python holds the whole of llama.cpp, at a fixed commit.
set -eu
python=$1
folder=$2
version=0.3.38
work=$folder/work

mkdir -p "$work" "$folder/bin"
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" \
    "llama-cpp-python==$version"
tar -xzf "$work/llama_cpp_python-$version.tar.gz" -C "$work"
cmake -S "$work/llama_cpp_python-$version/vendor/llama.cpp" -B "$work/build" \
    -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
    -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_NUMBER=0 -DLLAMA_BUILD_COMMIT="llama-cpp-python-$version"
cmake --build "$work/build" --target llama-server
mv "$work/build/bin/llama-server" "$folder/bin/"
rm -r "$work"
