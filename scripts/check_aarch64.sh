#!/usr/bin/env bash
# Runs the demo and the kernel tests as aarch64, under qemu, on a Debian 12 host.
#
#   scripts/check_aarch64.sh FOLDER [PYTEST ARGUMENTS]
#
# Everything is unpacked in FOLDER, which later runs reuse. Nothing is installed on the host.
set -euo pipefail
work=$(realpath -m "${1:?give a folder to work in}")
shift
cd "$(dirname "$0")/.."
root=$work/root

unpack_system() (
    mkdir -p "$work"/apt/{lists,archives}/partial
    cd "$work/apt"
    touch status # an empty list of installed packages, so that every dependency is fetched
    host=$(dpkg --print-architecture)
    apt=(
        apt-get -qq -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State=$PWD" -o "Dir::State::status=$PWD/status" -o "Dir::Cache=$PWD"
        -o APT::Architecture=arm64 -o "APT::Architectures=arm64,$host"
    )
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libstdc++6 libgomp1
    "${apt[@]}" download "qemu-user-static:$host"
    for package in archives/*.deb qemu-user-static_*.deb; do
        dpkg-deb --extract "$package" "$root"
    done
)

if [ ! -x "$work/python" ]; then
    unpack_system
    # Python takes this launcher for its executable, so the tests' subprocesses are emulated too.
    cat >"$work/python" <<'LAUNCHER'
#!/bin/sh
work=$(dirname "$0")
export PYTHONHOME="$work/root/usr" PYTHONPATH="$work/packages"
exec "$work/root/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "$work/root" -0 "$0" \
    "$work/root/usr/bin/python3.11" "$@"
LAUNCHER
    chmod +x "$work/python"
fi

python3 -m venv "$work/installer"
"$work/installer/bin/pip" install --quiet uv
"$work/installer/bin/uv" pip install --quiet --target "$work/packages" \
    --python "$work/installer" --python-version 3.11 --python-platform aarch64-manylinux_2_36 \
    --reinstall-package calrt-async '.[kit]' hypothesis pytest-asyncio pytest-timeout

export CALRT_CACHE_DIR=$work/cache
"$work/python" -c 'import platform; print(platform.machine(), platform.python_version())'
"$work/python" -m calrt_async.cli demo
# Compiling is many times slower under emulation, so only the tests of results run.
"$work/python" -m pytest --timeout 0 tests/kernels \
    --ignore=tests/kernels/test_{build,loader,parallel,targets}.py "$@"
