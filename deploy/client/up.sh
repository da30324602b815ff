# shellcheck shell=bash disable=SC2034,SC2154
# The verb `up` of tpu.sh.

upload_and_install() {
  local newline=$'\n'
  upload
  # On standard input, the secret and the token are in no command line, log or instance metadata.
  once_on_vm "install-$run_id" "${secret:+$secret$newline}$token" \
    sudo slipstream-upload/deploy/install.sh ${secret:+--secret-stdin} ${token:+--hf-token-stdin} \
    ${worker:+--slice "$hosts" "$worker" "$first_host"} ${model:+"$model"} "$@"
}

# Leaves every host but the first waiting for it, in the new release.
prepare_slice() {
  local first_host
  first_host=$(tpu_vm describe "$name" --format 'value(networkEndpoints[0].ipAddress)')
  [[ ! $dry_run ]] || first_host=ADDRESS-OF-HOST-0
  [[ $first_host ]] || die "$name has no internal address"
  worker=0
  upload_and_install "$@"
  secret=$(on_vm sudo "$service" secret | tail -n 1)
  [[ ! $dry_run ]] || secret=SECRET-OF-HOST-0
  [[ $secret ]] || die "host 0 of $name has made no secret for the slice"
  for ((worker = 1; worker < hosts; worker++)); do upload_and_install "$@"; done
  worker=0
  on_vm sudo "$service" stop # First, since its drain takes every host.
  for ((worker = 1; worker < hosts; worker++)); do on_vm sudo "$service" restart; done
  worker=''
}

read_token() {
  if [[ $hf_token_file ]]; then
    [[ -r $hf_token_file && ! -d $hf_token_file ]] || die "cannot read $hf_token_file"
    token=$(<"$hf_token_file")
    [[ $token ]] || die "$hf_token_file is empty"
  fi
  token=${token#$'\xef\xbb\xbf'}
  token=${token//[[:space:]]/}
  [[ $token =~ ^[A-Za-z0-9_.~+/=-]*$ ]] || die "${hf_token_file:-HF_TOKEN} holds more than a token"
}

up() {
  local flag example
  check_type
  [[ $timeout =~ ^[1-9][0-9]*$ ]] || die "--timeout $timeout is not a number of seconds"
  [[ $# == 0 || $model ]] || die "flags for the server replace the old ones, so give --model too"
  [[ $model == /* || ! -e $model ]] ||
    die "--model $model is on this machine. Give a hub name, or an absolute path on the VM"
  for flag; do
    flag=$(in_full "$flag")
    [[ $flag != --api-key* ]] || die "--api-key would show in command lines. The VM makes a key"
    [[ $flag != --slice-secret* ]] || die "--slice-secret would show in command lines. Host 0 makes one"
    [[ ! $flag =~ ^--(nnodes|node-rank|master-addr)(=|$) ]] || die "--type sets ${flag%%=*}"
    [[ ! $flag =~ ^--(grpc-)?port(=|$) ]] || die "the VM's ports are fixed. Give $flag to tunnel"
  done
  refuse_for_the_service "$model" "$@"
  [[ $model || ! $type =~ -(16|32)$ ]] || die "the default model is too small to split. Give --model"
  read_token
  pack
  choose_vm
  check "$@"
  [[ $vm_state != READY ]] || say "$name exists, so it is upgraded in place."
  start_vm
  if ((hosts > 1)); then prepare_slice "$@"; else upload_and_install "$@"; fi
  once_on_vm "restart-$run_id" '' sudo "$service" restart "$timeout"
  save_key
  example=$(on_vm sudo "$service" example | tail -n 1)
  [[ $dry_run ]] || cat <<END

$name is serving, and its API key is in $keys/api-key. Open a tunnel:
  $(again tunnel)
Then, in another terminal:
  $(quoted curl "http://127.0.0.1:8000${example%% *}" -H "@$keys/header" \
    -H 'Content-Type: application/json' -d "${example#* }")
It is billed until you run:
  $(again down)
END
  billed=''
}
