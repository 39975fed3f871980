#!/usr/bin/env bash
# Runs the demo and the kernel tests on a free-threaded Python, with the GIL off.
#
#   scripts/check_free_threaded.sh FOLDER [PYTEST ARGUMENTS]
#
# Takes the interpreter from $PYTHON, else python3.14t, else gets one with micromamba.
# Everything is installed in FOLDER, which later runs reuse.
set -euo pipefail
work=$(realpath -m "${1:?give a folder to work in}")
shift
cd "$(dirname "$0")/.."

python=${PYTHON:-$(command -v python3.14t || echo "$work/python/bin/python")}
if [ -z "${PYTHON:-}" ] && [ ! -x "$python" ]; then
    micromamba create --quiet --yes --prefix "$work/python" --channel conda-forge \
        python-freethreading=3.14
fi
"$python" -m venv "$work/venv"
export VIRTUAL_ENV="$work/venv" PATH="$work/venv/bin:$PATH" CALRT_CACHE_DIR=$work/cache
pip install --quiet uv
# Wheels only: uv then takes a pre-release where no release has one, as with safetensors 0.8.
uv pip install --quiet --only-binary :all: --no-binary calrt-async --editable '.[kit]' \
    hypothesis psutil pytest-asyncio pytest-timeout

# A Python that has only a GIL refuses this, and no extension module can switch the GIL back on.
export PYTHON_GIL=0
python -VV
calrt demo
pytest tests/kernels --ignore tests/kernels/test_targets.py "$@"
