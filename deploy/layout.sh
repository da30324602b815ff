# shellcheck shell=bash disable=SC2034
# Where things are on the VM, under $prefix. install.sh and service.sh read this.

program=${prefix?}/opt/slipstream
config=$prefix/etc/slipstream
state=$prefix/var/lib/slipstream
unit=$prefix/etc/systemd/system/slipstream.service

die() {
  echo "${0##*/}: error: $*" >&2
  exit 1
}

# A file that an editor may have given a byte-order mark or CRLF.
plain_text() { LC_ALL=C sed -e $'1s/^\xef\xbb\xbf//' -e 's/\r$//' "$1"; }

# The value of one of the service's variables, or nothing.
variable() {
  plain_text "$config/environment" | sed -n "s/^$1=[\"']\?\([^\"']*\).*/\1/p" | tail -n 1
}

[[ $EUID == 0 ]] || die "run this as root, with sudo"
