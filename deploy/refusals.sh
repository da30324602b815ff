# shellcheck shell=bash
# The arguments of `slipstream serve` that the service cannot take. install.sh refuses them, and so
# does tpu.sh, before a VM is billed. This keeps to bash 3.2.

# The server also reads vLLM's spellings of a flag, which must not get past a check.
in_full() {
  case $1 in
    -n | -n=*) printf '%s\n' "--nnodes${1#-n}" ;;
    -r | -r=*) printf '%s\n' "--node-rank${1#-r}" ;;
    --*) printf '%s\n' "${1//_/-}" ;;
    *) printf '%s\n' "$1" ;;
  esac
}

refuse_for_the_service() {
  local argument host='' previous=''
  for argument; do
    [[ $argument != *$'\n'* ]] || die "an argument holds a line break"
    argument=$(in_full "$argument")
    [[ $argument != --config && $argument != --config=* ]] ||
      die "--config would hide its flags from these checks. Give them as flags"
    [[ $argument != --no-api-key ]] || die "the service always has an API key"
    [[ $argument != --ssl-* ]] || die "health checks and the tunnel are plain HTTP. Add TLS by a proxy"
    [[ $previous != --host ]] || host=$argument
    [[ $argument != --host=* ]] || host=${argument#*=}
    previous=$argument
  done
  [[ ! $host || $host == 127.0.0.1 || $host == 0.0.0.0 ]] ||
    die "--host must be 127.0.0.1 or 0.0.0.0, since health checks and the tunnel use loopback"
}
