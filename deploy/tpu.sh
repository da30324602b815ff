#!/usr/bin/env bash
# Runs Slipstream on a Cloud TPU VM, through gcloud. It keeps to bash 3.2, which macOS has.
set -euo pipefail

usage() {
  cat <<'END'
Usage: deploy/tpu.sh VERB --zone ZONE [OPTIONS] [-- FLAGS]

Verbs:
  up      Create the VM or upgrade it, and wait until it serves. FLAGS go to `slipstream serve`.
  status  Show the VM and the service. The exit status is 1 unless the server is ready.
  logs    Print the service's log. FLAGS go to journalctl.
  tunnel  Bring the HTTP and gRPC ports to this machine, until Ctrl-C.
  bench   Measure the server from the VM. FLAGS go to `slipstream-bench run`.
  doctor  Run `slipstream doctor` on the VM.
  down    Delete the VM, after asking.

Options:
  --zone ZONE           [default: CLOUDSDK_COMPUTE_ZONE]
  --project PROJECT     [default: gcloud's]
  --name NAME           The VM's name.  [default: slipstream]
  --dry-run             Print every command, and run none.
  --model MODEL         up: what to serve.  [default: as before, or SmolLM2-135M-Instruct in int8]
  --type TYPE           up: v5litepod-1, -4, -8, -16 or -32, or v6e-1, -4 or -8.  [default: v5litepod-1]
  --spot                up: a spot VM, which is cheaper and can be taken away.
  --hf-token-file FILE  up: a hub token, for a gated model.  [default: HF_TOKEN]
  --timeout SECONDS     up: how long to wait for the server.  [default: 3600]
  --port PORT           tunnel: the HTTP port on this machine.  [default: 8000]
  --grpc-port PORT      tunnel: the gRPC port on this machine.  [default: 9000]
  --follow              logs: keep printing.
  --worker N            logs, doctor: which host of a slice.  [default: 0]
  --out FILE            bench: save the result on this machine.
  --yes                 down: do not ask.

Example:
  deploy/tpu.sh up --zone us-west4-a --type v5litepod-8 --spot \
    --model HuggingFaceTB/SmolLM2-360M-Instruct -- --quantization int8
END
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
service=/opt/slipstream/current/deploy/service.sh
zone=${CLOUDSDK_COMPUTE_ZONE:-} project='' name=slipstream dry_run='' model='' type='' spot=''
hf_token_file='' timeout=3600 port=8000 grpc_port=9000 follow='' out='' yes='' billed='' worker=''
secret='' token=${HF_TOKEN:-}
unset HF_TOKEN # gcloud has no use for it.

say() { echo "$*" >&2; }

die() {
  say "tpu.sh: error: $*"
  exit 1
}

# The words as a shell would need them.
quoted() {
  local word line=''
  for word; do
    # shellcheck disable=SC2001  # Bash's own substitution treats quotes differently by version.
    [[ $word =~ ^[A-Za-z0-9_./:=,@+-]+$ ]] || word="'$(sed "s/'/'\\\\''/g" <<<"$word")'"
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

# Descriptor 3 is our standard output, even where a command's is captured.
exec 3>&1
run() {
  if [[ $dry_run ]]; then quoted "$@" >&3; else "$@" 3>&-; fi
}

# The zone goes first, because whatever follows a -- is for ssh.
tpu_vm() { run gcloud compute tpus tpu-vm "$1" "${place[@]}" "${@:2}"; }

on_vm() { tpu_vm ssh "$name" ${worker:+--worker "$worker"} --command "$(quoted "$@")"; }

# How to call this script again for the same VM.
again() { quoted "$0" "$1" --name "$name" "${place[@]}"; }

# Sets vm_state, which is empty if there is no such VM, and vm_type and vm_spot.
describe() {
  local facts=''
  # With the API off, gcloud would ask a question that nobody sees, and wait for the answer.
  if ! facts=$(tpu_vm describe "$name" --quiet \
    --format 'value(state,acceleratorType.basename(),schedulingConfig.spot)' 2>"$scratch/error"); then
    if ! grep -q NOT_FOUND "$scratch/error"; then
      cat "$scratch/error" >&2
      die "cannot look up $name. docs/deploy.md has the login, API and roles that it takes"
    fi
  fi
  read -r vm_state vm_type vm_spot <<<"$facts"
  [[ $vm_spot == True ]] || vm_spot=''
}

require_vm() {
  describe
  [[ $vm_state || $dry_run ]] || die "there is no VM named $name in $zone"
}

require_ready_vm() {
  require_vm
  [[ $vm_state == READY || $dry_run ]] || die "$name is $vm_state. See: $(again up)"
}

create() {
  local runtime=v2-alpha-tpuv5-lite kind=on-demand
  type=${type:-v5litepod-1}
  [[ $type != v6e-* ]] || runtime=v2-alpha-tpuv6e
  [[ ! $spot ]] || kind=spot
  say "Creating $name ($type, $kind) in $zone. It is billed until you delete it."
  billed='may exist, and is then being billed'
  { tpu_vm create "$name" --accelerator-type "$type" --version "$runtime" ${spot:+--spot} 2>&1 |
    tee "$scratch/refusal" >&2; } && return
  describe # A failed creation can leave a VM behind.
  if [[ ! $vm_state ]]; then
    billed=''
    say "No VM was created, so nothing is being billed."
  fi
  if grep -qi quota "$scratch/refusal"; then
    die "the project lacks $kind quota for a $type in $zone. Ask for it (see docs/deploy.md)," \
      "or try a smaller --type. Spot and on-demand quotas are separate"
  elif grep -qiE 'capacity|RESOURCE_EXHAUSTED|stockout' "$scratch/refusal"; then
    die "$zone has no capacity for a $type now. Try later, or another --zone or --type"
  fi
  die "gcloud could not create $name. Its reason is above"
}

reuse() {
  local replace
  replace="To replace it, first run: $(again down)"
  case $vm_state in
    PREEMPTED | TERMINATED) die "$name is $vm_state, and cannot be started again. $replace" ;;
    STOPPED) ;;
    *) billed='is still being billed' ;;
  esac
  [[ ${type:-$vm_type} == "$vm_type" ]] || die "$name exists as a $vm_type, not a $type. $replace"
  [[ ! $spot || $vm_spot ]] || die "$name exists, and is not a spot VM. $replace"
  case $vm_state in
    READY) say "$name exists, so it is upgraded in place." ;;
    STOPPED) billed='may have started, and is then being billed' && tpu_vm start "$name" ;;
    *) die "$name is $vm_state. Try again once it is READY" ;;
  esac
}

upload_and_install() {
  local install
  tpu_vm scp "$scratch/slipstream.tar.gz" "$name:slipstream.tar.gz" ${worker:+--worker "$worker"}
  install="rm -rf slipstream-upload && mkdir slipstream-upload"
  install="$install && tar -xzf slipstream.tar.gz -C slipstream-upload && $(quoted \
    sudo slipstream-upload/deploy/install.sh ${secret:+--secret-stdin} ${token:+--hf-token-stdin} \
    ${worker:+--slice "$hosts" "$worker" "$first_host"} ${model:+"$model"} "$@")"
  # On standard input, the secret and the token are in no command line, log or instance metadata.
  tpu_vm ssh "$name" ${worker:+--worker "$worker"} --command "$install" \
    < <([[ ! $secret ]] || echo "$secret" && printf '%s' "$token")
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

# The key goes to files that only this user can read, so that curl's command line need not hold it.
save_key() {
  local key
  key=$(on_vm sudo "$service" key | tail -n 1)
  [[ ! $dry_run ]] || return 0
  [[ $key ]] || die "the VM has no API key. Run: $(again up)"
  (
    umask 077
    mkdir -p "$keys"
    echo "$key" >"$keys/api-key"
    echo "Authorization: Bearer $key" >"$keys/header"
  )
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
  local flag example hosts=1
  [[ $type =~ ^((v5litepod|v6e)-[148]|v5litepod-(16|32))?$ ]] ||
    die "--type $type is not v5litepod-1, -4, -8, -16 or -32, nor v6e-1, -4 or -8"
  [[ $timeout =~ ^[1-9][0-9]*$ ]] || die "--timeout $timeout is not a number of seconds"
  [[ $# == 0 || $model ]] || die "flags for the server replace the old ones, so give --model too"
  [[ $model == /* || ! -e $model ]] ||
    die "--model $model is on this machine. Give a hub name, or an absolute path on the VM"
  for flag; do
    [[ $flag != --api-key* ]] || die "--api-key would show in command lines. The VM makes a key"
    [[ $flag != --slice-secret* ]] || die "--slice-secret would show in command lines. Host 0 makes one"
    [[ $flag != --no-api-key ]] || die "the VM always has an API key"
    [[ ! $flag =~ ^--(grpc-)?port(=|$) ]] || die "the VM's ports are fixed. Give $flag to tunnel"
  done
  [[ $model || ! $type =~ -(16|32)$ ]] || die "the default model is too small to split. Give --model"
  read_token
  "$checkout/deploy/sources.sh" >"$scratch/sources"
  # COPYFILE_DISABLE keeps macOS from adding files of its own.
  COPYFILE_DISABLE=1 run tar -czf "$scratch/slipstream.tar.gz" -C "$checkout" -T "$scratch/sources"
  describe
  [[ ! $dry_run ]] || say "If $name exists, the next command is skipped."
  if [[ $vm_state ]]; then reuse; else create; fi
  billed='is still being billed'
  [[ ! ${type:-$vm_type} =~ -(16|32)$ ]] || hosts=$((BASH_REMATCH[1] / 4))
  if ((hosts > 1)); then prepare_slice "$@"; else upload_and_install "$@"; fi
  on_vm sudo "$service" restart "$timeout"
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
}

status() {
  require_vm
  [[ $dry_run ]] || echo "$name in $zone: $vm_state, $vm_type${vm_spot:+, spot}"
  [[ $vm_state == READY || $dry_run ]] || exit 1
  on_vm sudo "$service" status
}

logs() {
  require_ready_vm
  on_vm sudo journalctl --unit slipstream --no-pager --lines 200 ${follow:+--follow} "$@"
}

tunnel() {
  local number
  for number in "$port" "$grpc_port"; do
    [[ $number =~ ^[1-9][0-9]{0,4}$ && $number -le 65535 ]] || die "$number is not a port"
  done
  require_ready_vm
  save_key
  say "HTTP is at http://127.0.0.1:$port and gRPC at 127.0.0.1:$grpc_port, until Ctrl-C."
  say "The API key is in $keys/api-key."
  tpu_vm ssh "$name" -- -N -o ExitOnForwardFailure=yes -o ServerAliveInterval=30 \
    -L "127.0.0.1:$port:127.0.0.1:8000" -L "127.0.0.1:$grpc_port:127.0.0.1:9000"
}

bench() {
  [[ ! $out || (-w $(dirname "$out") && ! -d $out) ]] || die "--out $out cannot be written"
  [[ ! -e $out || -w $out ]] || die "--out $out cannot be written"
  [[ ! -s $out ]] || { grep -q '"format_version"' "$out" && grep -q '"model_id"' "$out"; } ||
    die "--out $out exists and is no result, so it would be lost. Name another file"
  require_ready_vm
  if [[ ! $out ]]; then
    on_vm sudo "$service" bench "$@"
    return
  fi
  local status=0
  on_vm rm -f slipstream-bench.json # Or a failed run would leave an earlier one to be fetched.
  on_vm sudo "$service" bench "$@" --out slipstream-bench.json || status=$?
  tpu_vm scp "$name:slipstream-bench.json" "$scratch/result.json" # scp would misread a colon.
  [[ ! $dry_run ]] || return 0
  # The result goes beside --out first, so that neither a failed run nor a full disk costs that.
  local beside=${out%.json}.partial-$$.json
  (set -o noclobber && cat "$scratch/result.json" >"$beside")
  ((status == 0)) || die "the run failed. What it measured is in $beside"
  cp -- "$beside" "$out" # A file that is there keeps its mode.
  rm -- "$beside"
}

doctor() {
  require_ready_vm
  on_vm sudo "$service" doctor
}

down() {
  local answer=''
  require_vm
  if [[ ! $yes && ! $dry_run ]]; then
    printf 'Delete %s (%s, %s) and its disk? [y/N] ' "$name" "$vm_type" "$zone" >&2
    read -r answer || true
    [[ $answer =~ ^[Yy]([Ee][Ss])?[[:space:]]*$ ]] || die "$name was not deleted. --yes skips this"
  fi
  billed='may still be billed'
  tpu_vm delete "$name" --quiet
  run rm -rf "$keys"
}

finish() {
  local code=$?
  rm -rf "$scratch"
  if [[ $code != 0 && $billed ]]; then
    say "The VM $name $billed. To delete it:"
    say "  $(again down)"
  fi
}

verb=${1:---help}
case $verb in
  up | status | logs | tunnel | bench | doctor | down) shift ;;
  -h | --help) usage && exit ;;
  *) die "no such verb: $verb. The verb comes first; see --help" ;;
esac
while (($#)); do
  [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
  option=$1 field=${1#--}
  shift
  case $verb$option in
    "$verb"--zone | "$verb"--project | "$verb"--name | up--model | up--type | up--timeout | \
      up--hf-token-file | tunnel--port | tunnel--grpc-port | bench--out | logs--worker | \
      doctor--worker)
      [[ ${1:--} != -* ]] || die "$option needs a value"
      printf -v "${field//-/_}" %s "$1"
      shift
      ;;
    "$verb"--dry-run | up--spot | logs--follow | down--yes) printf -v "${field//-/_}" 1 ;;
    up-- | logs-- | bench--) break ;;
    "$verb"-h | "$verb"--help) usage && exit ;;
    *) die "$verb does not take $option. See --help" ;;
  esac
done
[[ $zone ]] || die "give --zone, or set CLOUDSDK_COMPUTE_ZONE"
[[ $zone =~ ^[a-z]+-[a-z0-9]+-[a-z0-9]+$ ]] || die "--zone $zone is not a zone such as us-west4-a"
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || die "--name $name: use a-z, 0-9 and -, with a letter first"
[[ $project =~ ^[a-z0-9.:-]*$ ]] || die "--project $project is not a project's id"
[[ $worker =~ ^[0-7]?$ ]] || die "--worker $worker is not a host's number, from 0 to 7"
[[ $dry_run ]] || command -v gcloud >/dev/null || die "gcloud is not installed: see docs/deploy.md"

place=(--zone "$zone" ${project:+--project "$project"})
keys=${XDG_CONFIG_HOME:-$HOME/.config}/slipstream/$name.$zone${project:+.$project}
scratch=$(mktemp -d)
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
"$verb" "$@"
