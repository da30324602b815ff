#!/usr/bin/env bash
# Installs this checkout as a systemd service, on the machine that it runs on.
set -euo pipefail
umask 022

usage() {
  cat <<'END'
Usage: sudo deploy/install.sh [OPTIONS] [MODEL [FLAGS OF `slipstream serve`]]

Installs beside the running release, which serves on until `service.sh restart`.
Without MODEL, the last model and flags are kept.

  --hf-token-stdin  Read a hub token from standard input, and keep it for the service.
  --prefix DIR      Install under DIR in place of /.
  --user NAME       The service's user, made if need be.  [default: slipstream]
  --extra NAME      Install this extra too. A machine with chips gets `tpu` anyway.
  --slice N R HOST  This is host R of the N that make one replica, and HOST is host 0's address.
  --secret-stdin    Read the slice's secret from the first line of standard input, and keep it.
                    Host 0 makes one, which `service.sh secret` prints there.
  --aside           Only make a copy for qualify.sh, and leave the service as it is.

Example:
  sudo deploy/install.sh HuggingFaceTB/SmolLM2-360M-Instruct --quantization int8
  sudo /opt/slipstream/current/deploy/service.sh restart
END
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
prefix='' user=slipstream extras=() read_token='' token='' slice=() read_secret='' secret=''
aside=''
while [[ ${1:-} == -* ]]; do
  case $1 in
    --hf-token-stdin) read_token=1 ;;
    --secret-stdin) read_secret=1 ;;
    --aside) aside=1 ;;
    --prefix) prefix=$(realpath -m "${2:?--prefix needs a folder}") && shift ;;
    --user) user=${2:?--user needs a name} && shift ;;
    --extra) extras+=("${2:?--extra needs a name}") && shift ;;
    --slice) slice=("${2:-}" "${3:-}" "${4:?--slice needs N, R and HOST}") && shift 3 ;;
    -h | --help) usage && exit ;;
    *) echo "install.sh: error: no such option: $1. MODEL goes before its flags" >&2 && exit 2 ;;
  esac
  shift
done
# shellcheck source=deploy/layout.sh
source "$checkout/deploy/layout.sh"
# shellcheck source=deploy/refusals.sh
source "$checkout/deploy/refusals.sh"

install_packages() {
  local missing=() python=${PYTHON:-python3}
  command -v curl >/dev/null || missing+=(curl)
  "$python" -m pip --version &>/dev/null || "$python" -c 'import ensurepip' &>/dev/null ||
    missing+=(python3-pip)
  ((${#missing[@]})) || return 0
  # A new VM is often still running its unattended upgrades.
  apt-get update -qq || echo "Going on with the package lists that are here."
  DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq "${missing[@]}"
}

build_release() {
  "$checkout/deploy/sources.sh" | tar -C "$checkout" -c -T - | tar -C "$release" -x --no-same-owner
  chmod -R u=rwX,go=rX "$release"
  # The service's user cannot read a Python in root's home, nor write bytecode here.
  UV_PYTHON_INSTALL_DIR=$program/python UV_COMPILE_BYTECODE=1 \
    "$release/deploy/setup.sh" "$release/.venv" "${extras[@]}"
  runuser -u "$user" -- "$release/.venv/bin/python" -c '' ||
    die "$user cannot run $(realpath "$release/.venv/bin/python"). Name another with PYTHON="
}

check_arguments() {
  local parse_only='from slipstream_server.cli import main as m; m.serve.callback = None; m.main()'
  runuser -u "$user" -- "$release/.venv/bin/python" -c "$parse_only" serve "$@" ||
    die "the new release refuses these arguments, so nothing was changed"
}

# Only shell built-ins see the value, so it is in no process's command line.
set_variable() {
  local others
  others=$(plain_text "$config/environment" | sed "/^$1=/d")
  (umask 077 && printf '%s\n' ${others:+"$others"} "$1=$2" >"$config/environment.new")
  mv "$config/environment.new" "$config/environment"
}

random_key() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

write_settings() {
  local key
  [[ -e $config/environment ]] || install -m 600 /dev/null "$config/environment"
  key=$(variable SLIPSTREAM_API_KEY)
  set_variable SLIPSTREAM_API_KEY "${key:-$(random_key)}"
  [[ ! $token ]] || set_variable HF_TOKEN "$token"
  if ((${#slice[@]})); then
    set_variable SLIPSTREAM_SLICE_SECRET "${secret:-$(random_key)}"
    set_variable SLIPSTREAM_NNODES "${slice[0]}"
    set_variable SLIPSTREAM_NODE_RANK "${slice[1]}"
    set_variable SLIPSTREAM_MASTER_ADDR "${slice[2]}"
  fi
  printf '%s\n' "$@" >"$config/arguments"
}

write_unit() {
  local arguments text
  # In a unit, each of \ " % and $ has a meaning.
  arguments=$(sed -e 's/[\\"]/\\&/g' -e 's/[%$]/&&/g' -e 's/.*/"&"/' "$config/arguments" | paste -sd ' ')
  text=$(sed -e "s|@USER@|$user|g" -e "s|@PROGRAM@|$program|g" -e "s|@CONFIG@|$config|g" \
    -e "s|@STATE@|$state|g" "$release/deploy/slipstream.service")
  printf '%s\n' "${text%@ARGUMENTS@*}$arguments${text#*@ARGUMENTS@}" >"$unit"
}

[[ ! $aside || $# == 0 ]] || die "--aside serves nothing, so it takes no MODEL"
[[ $prefix =~ ^[A-Za-z0-9_./-]*$ ]] || die "--prefix may hold only letters, digits and _ . / -"
[[ $user =~ ^[a-z_][a-z0-9_-]*$ ]] || die "--user $user is not a user name"
[[ ${slice[*]} =~ ^([1-9][0-9]*\ (0|[1-9][0-9]*)\ [A-Za-z0-9.:-]+)?$ ]] ||
  die "--slice ${slice[*]} is not a count, a rank and an address"
for argument; do
  argument=$(in_full "$argument")
  [[ ! $argument =~ ^--(nnodes|node-rank|master-addr)(=|$) ]] || die "use --slice for $argument"
  [[ $argument != --api-key* ]] || die "a flag would show the key. Put it in $config/environment"
  [[ $argument != --slice-secret* ]] || die "a flag would show the secret. Use --secret-stdin"
  [[ ! $argument =~ ^--(grpc-)?port(=|$) ]] || die "set ports in $config/environment"
done
refuse_for_the_service "$@"
if [[ $read_secret ]]; then
  ((${#slice[@]})) || die "--secret-stdin needs --slice"
  read -r secret || true
  secret=$(printf '%s' "$secret" | plain_text -)
  [[ $secret =~ ^[A-Za-z0-9_.~+/=-]+$ ]] || die "standard input holds no secret"
elif [[ -e $config/environment ]]; then
  secret=$(variable SLIPSTREAM_SLICE_SECRET)
fi
[[ $secret || ${slice[1]:-0} == 0 ]] ||
  die "host ${slice[1]} needs host 0's secret. Pipe \`service.sh secret\` from there to --secret-stdin"
if [[ $read_token ]]; then
  token=$(plain_text - | tr -d '[:space:]')
  [[ $token =~ ^[A-Za-z0-9_.~+/=-]+$ ]] || die "standard input holds no hub token"
fi
if (($# == 0)); then
  saved=(HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8)
  [[ ! -s $config/arguments ]] || mapfile -t saved < <(plain_text "$config/arguments" | grep .)
  set -- "${saved[@]}"
fi

mkdir -p "$program/releases" "$config" "${unit%/*}" "${state%/*}"
exec 9>"$program/lock"
flock --nonblock 9 || die "another installation, or qualify, is running"
install_packages
id "$user" &>/dev/null ||
  useradd --system --user-group --home-dir "$state" --shell /usr/sbin/nologin "$user"
install -d -m 750 -o "$user" -g "$user" "$state"

if [[ $aside ]]; then
  release=$program/aside
  echo "Installing Slipstream in $release, beside any service."
  rm -rf "$release" && mkdir "$release" && cd "$release"
  build_release
  exit
fi

echo "Installing Slipstream in $program, to serve: $*"
release=$(mktemp -d "$program/releases/$(date -u +%Y%m%d-%H%M%S)-XXX")
trap 'rm -rf "$release"' EXIT
cd "$release" # Not root's home, which the service's user cannot enter.
build_release
check_arguments "$@"
write_settings "$@"
write_unit
ln -sfn "$release" "$program/current"
trap - EXIT
echo "Installed. It takes over at: sudo $program/current/deploy/service.sh restart"
