#!/usr/bin/env bash
# Prints the project's source files, one to a line. tpu.sh uploads these and install.sh installs
# them, readable by all, so a token or a .env that lies in the checkout must never be among them.
#
# A file is source if files.txt has a pattern for it, in which * spans folders, and if git does not
# ignore it. It need not be committed. This keeps to bash 3.2, as tpu.sh does.
set -euo pipefail
cd "$(dirname "$0")/.."
export LC_ALL=C

# Links are left out, and so are hidden names and any that tar or git would have to unquote.
files=$(while read -r pattern; do
  find "${pattern%%/\**}" \( -name '.*' -o -name '*[!A-Za-z0-9_.-]*' \) -prune \
    -o -type f -path "$pattern" -print || exit
done <deploy/files.txt)

ignored=''
# The installer runs as root, in another user's clone. Status 1 means that nothing is ignored.
[[ ! -e .git ]] || ignored=$(git -c safe.directory="$(pwd -P)" check-ignore --stdin <<<"$files") ||
  (($? == 1)) || {
  echo "sources.sh: error: git cannot say which files this clone ignores. Its reason is above" >&2
  exit 1
}
grep -vxF -e "${ignored:-/}" <<<"$files"
