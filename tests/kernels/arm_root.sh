#!/usr/bin/env bash
# Unpacks Debian's 64-bit Arm Python, its headers and NumPy into a folder, for qemu-user. It installs nothing.
set -euo pipefail
root=$(realpath -m "$1") python=$2
mkdir -p "$root"/apt/{lists,archives}/partial
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::Status=/dev/null
  -o Dir::State::Lists="$root/apt/lists" -o Dir::Cache="$root/apt" -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
version=$(basename "$(realpath "$root/usr/bin/python3")")
"$python" -m pip install --quiet --target "$root/usr/lib/python3/dist-packages" --only-binary :all: \
  --platform manylinux_2_28_aarch64 --python-version "${version#python}" numpy
