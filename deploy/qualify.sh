#!/usr/bin/env bash
# Runs `slipstream-bench qualify` on the VM, as the service's user and with the chips to itself.
# `install.sh --aside` installs it, and tpu.sh calls it.
#
#   sudo /opt/slipstream/aside/deploy/qualify.sh FILE [--minutes N] [--quick]
set -euo pipefail
umask 022

release=$(cd "$(dirname "$0")/.." && pwd -P)
prefix=${release%/opt/slipstream/aside}
# shellcheck source=deploy/layout.sh
source "$release/deploy/layout.sh"
[[ $prefix != "$release" ]] || die "this copy is not installed. Run install.sh --aside first"
file=$(realpath -m "${1:?usage: qualify.sh FILE [--minutes N] [--quick]}")
shift
minutes=15
[[ ${1:-} != --minutes ]] || minutes=$2

# The installer's lock also keeps `up` from starting a server in the middle of the run.
exec 9>"$program/lock"
flock --nonblock 9 || die "an installation, or another qualify, is running"
user=$(stat --format %U "$state")
home=$state/qualify stopped=''
# It gets none of the service's variables, so neither its key nor its token.
as_user=(setpriv --reuid "$user" --regid "$user" --init-groups
  env HOME="$home" XDG_CACHE_HOME="$home/cache" TPU_LOG_DIR="$home/tpu_logs")

# shellcheck disable=SC2329  # The trap calls it.
finish() {
  set +e
  trap '' INT TERM HUP PIPE
  # The shell's own list has the run even if a signal came in the moment that it was started.
  for running in $(jobs -p); do kill "$running" && wait "$running"; done
  [[ $stopped ]] || return 0
  systemctl start slipstream || die "the server could not be started again"
  echo "The server is starting again."
}
trap finish EXIT
trap 'exit 143' INT TERM HUP PIPE

cd "$state"
"${as_user[@]}" mkdir -p "$home"
"${as_user[@]}" rm -f "$home/result.json"
# A server that is between two attempts to start would take the chips too.
if [[ ! $(systemctl show --property ActiveState --value slipstream) =~ ^(inactive|failed|)$ ]]; then
  echo "A chip belongs to one process, so the server stops until the run ends."
  stopped=1
  systemctl stop slipstream
fi
"$release/deploy/chips.sh" "$user" "$prefix"
ulimit -l unlimited 2>/dev/null || true # The unit has no limit either.

# Each stage has its own time limit. This one is so that the server comes back even if those fail.
timeout --kill-after 1m "$((minutes + 45))m" "${as_user[@]}" \
  "$release/.venv/bin/slipstream-bench" qualify --output "$home/result.json" "$@" 9>&- &
status=0
wait $! || status=$?
if [[ -s $home/result.json ]]; then
  "${as_user[@]}" cat "$home/result.json" >"$file.new" # As root, this could follow a link anywhere.
  mv "$file.new" "$file"
fi
exit "$status"
