#!/usr/bin/env bash
# arm_setup.sh FOLDER: unpacks Debian 12's AArch64 Python into FOLDER/sysroot, and the peers' wheels
# into FOLDER/site. The system's own apt state is untouched. PYTHON names an interpreter with pip.
set -euo pipefail
mkdir -p "$1" && cd "$1"
mkdir -p apt/lists/partial apt/cache/archives/partial && touch apt/status
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
  -o "Dir::State::lists=$PWD/apt/lists" -o "Dir::State::status=$PWD/apt/status"
  -o "Dir::Cache=$PWD/apt/cache")
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6 libgomp1
for package in apt/cache/archives/*.deb; do dpkg-deb -x "$package" sysroot; done
"${PYTHON:-python3}" -m pip install -q --no-deps --only-binary=:all: --python-version 3.11 \
  --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 --target site \
  ai-edge-litert onnxruntime numpy flatbuffers
