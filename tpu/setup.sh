#!/usr/bin/env bash
# Sets up a TPU VM: a current Python, jax[tpu], jaxhooks and the project in the current directory.
# It is safe to repeat, and leaves alone apt, which a new VM keeps locked.
#
# `jaxhooks-tpu run` runs it on every worker, and sources ~/.jaxhooks/env.sh before the job.
set -euo pipefail

root="$HOME/.jaxhooks"
kit="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
mkdir -p "$root"

# The VM images' own Python is too old for JAX. uv fetches another.
PATH="$PATH:$root/uv/bin"
if ! command -v uv >/dev/null; then
  python3 -m pip install --quiet --target "$root/uv" uv || {
    echo "Cannot install uv with 'python3 -m pip'. Put uv or pip on this machine." >&2
    exit 1
  }
fi
python="$(cat "$kit/python-version" 2>/dev/null || echo 3.12)"
if [[ "$("$root/venv/bin/python" --version 2>/dev/null)" != "Python $python."* ]]; then
  rm -rf "$root/venv"
  uv venv --quiet --no-project --seed --python "$python" "$root/venv"
fi

# One resolution for everything, so that no requirement can move JAX away from its libtpu.
if [[ -e /dev/nvidiactl ]]; then wanted=("jax[cuda12]"); else wanted=("jax[tpu]"); fi
for wheel in "$kit"/jaxhooks-*.whl; do
  if [[ -f "$wheel" ]]; then wanted+=(--reinstall-package jaxhooks "${wheel}[gcs]"); fi
done
if [[ -s "$kit/constraints.txt" ]]; then wanted+=(--constraint "$kit/constraints.txt"); fi
if [[ -f requirements.txt ]]; then
  wanted+=(--requirement requirements.txt)
elif grep -qs '^\[project\]' pyproject.toml; then
  wanted+=(--requirement pyproject.toml)
fi
uv pip install --quiet --no-sources --python "$root/venv/bin/python" "${wanted[@]}"

if [[ -e /dev/accel0 || -e /dev/vfio/0 ]]; then
  # JAX asks for huge pages on v5e and later, where they shorten the TPU runtime's start.
  echo always | sudo -n tee /sys/kernel/mm/transparent_hugepage/enabled >/dev/null || true
  # Otherwise a logout can take away the shared memory of a detached job's data loaders.
  sudo -n loginctl enable-linger "$(id -un)" || true
fi

cat >"$root/env.sh" <<'END'
export VIRTUAL_ENV="$HOME/.jaxhooks/venv"
export PATH="$VIRTUAL_ENV/bin:$PATH"
export PYTHONPATH="$HOME/.jaxhooks/code:$HOME/.jaxhooks/code/src${PYTHONPATH:+:$PYTHONPATH}"
END
