#!/usr/bin/env bash
# Makes a virtual environment, and installs this checkout in it at the pinned versions.
# `make` and install.sh both use it.
#
#   setup.sh VENV [EXTRA...]    On a machine with TPU chips, the `tpu` extra is added.
#   setup.sh --bare VENV        Only Python, pip and uv.
#
# PYTHON names the interpreter to start from. Tests set PCI_DEVICES.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
pins=$checkout/constraints.txt

die() {
  echo "setup.sh: error: $*" >&2
  exit 1
}

# The ids are those of slipstream_engine/platform/host.py, which cannot be imported yet.
has_tpu() {
  local device
  for device in "${PCI_DEVICES:-/sys/bus/pci/devices}"/*; do
    grep -qsx 0x1ae0 "$device/vendor" &&
      grep -qsxE '0x00(27|5e|62|63|6f|76)' "$device/device" && return
  done
  return 1
}

# Debian and Ubuntu package pip and ensurepip apart from Python. Either one will do.
fetch_uv() {
  local pip=("$python" -m pip)
  if ! "${pip[@]}" --version &>/dev/null; then
    "$python" -m venv "$scratch/pip" &>/dev/null ||
      die "$python has neither pip nor ensurepip. Run: sudo apt install python3-pip"
    pip=("$scratch/pip/bin/python" -m pip)
  fi
  PIP_ROOT_USER_ACTION=ignore "${pip[@]}" install --quiet --disable-pip-version-check \
    --target "$scratch" "$(grep -o '^uv==[0-9.]*' "$pins")" || die "pip could not fetch uv"
}

choose_python() {
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    "$python" -c 'import sys; print(sys.executable)'
    return
  fi
  echo "$("$python" --version 2>&1) is too old for Slipstream, so uv brings a newer one." >&2
  "$uv" python find --system '>=3.11' 2>/dev/null && return
  "$uv" python install --no-bin 3.11 >&2 || die "no Python 3.11 or newer is installed," \
    "and uv could not download one. Install one and name it: make serve PYTHON=python3.12"
  "$uv" python find --system 3.11
}

create() {
  command -v "$python" >/dev/null || die "there is no $python. Name a Python 3 with PYTHON="
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  if ! uv=$(command -v uv); then
    fetch_uv
    uv=$scratch/bin/uv
  fi
  local interpreter
  interpreter=$(choose_python)
  "$uv" venv --quiet --no-project --allow-existing --python "$interpreter" "$venv"
  "$uv" pip install --quiet --python "$venv/bin/python" --constraint "$pins" pip uv
}

bare=
if [[ ${1:-} == --bare ]]; then
  bare=1
  shift
fi
[[ ${1:--} != -* ]] || die "usage: setup.sh [--bare] VENV [EXTRA...]"
venv=$1
shift

[[ -x $venv/bin/uv && -x $venv/bin/python ]] || create
[[ ! $bare ]] || exit 0
if has_tpu; then
  echo "This machine has TPU chips, so libtpu is installed too."
  set -- "$@" tpu
fi
extras=$(IFS=, && echo "$*")
# With bytecode, since a service may not write its own, and would compile JAX at every start.
"$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --constraint "$pins" \
  --editable "$checkout${extras:+[$extras]}"
