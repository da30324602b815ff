"""Each verb of deploy/tpu.sh, against a stand-in for gcloud.

The script's gcloud flags, except --worker and --ssh-flag, were checked against the reference of
gcloud 588. No test reaches Google Cloud, uses SSH or the tunnel, or runs on macOS.
"""

import json
import re
import shlex
import tarfile

import pytest

from tests.deploy.cloud import DEPLOY, Cloud

READY = ["READY", "v5litepod-8", ""]
SERVICE = "sudo /opt/slipstream/current/deploy/service.sh"
DOWN = "tpu.sh down --name slipstream --zone us-west4-a"
TOKEN = "hf_madeUpForThisTest"
# As users have reported them, but for the names.
NO_QUOTA = (
    "RESOURCE_EXHAUSTED: Quota limit 'TPUV5sLitepodServingPerProjectPerZoneForTPUAPI' "
    "has been exceeded. Limit: 0 in zone us-west4-a."
)
NO_CAPACITY = '{"code": 8, "message": "There is no more capacity in the zone \\"us-west4-a\\""}'


@pytest.fixture
def cloud(tmp_path):
    return Cloud(tmp_path)


def installation(cloud):
    (call,) = [call for call in cloud.calls if "install.sh" in (call.get("command") or "")]
    return call


def test_up_creates_installs_waits_and_prints_a_curl_line(cloud):
    output = cloud.succeeds("up", "--type=v5litepod-8", "--spot")
    assert cloud.verbs == ["describe", "create", "scp", *["ssh"] * 5]
    assert cloud.vm == ["READY", "v5litepod-8", "True"]
    assert cloud.calls[1]["version"] == "v2-alpha-tpuv5-lite"
    assert cloud.commands[2] == f"{SERVICE} restart 3600"
    (curl,) = [shlex.split(line) for line in output.splitlines() if "curl" in line]
    assert curl[1:4] == ["http://127.0.0.1:8000/v1/completions", "-H", f"@{cloud.keys}/header"]
    assert json.loads(curl[-1]) == {"prompt": "A"}
    assert (cloud.keys / "header").read_text() == "Authorization: Bearer made-up-key\n"
    assert {path.stat().st_mode & 0o077 for path in cloud.keys.iterdir()} == {0}
    assert DOWN in output

    with tarfile.open(cloud.folder / "home/slipstream.tar.gz") as archive:
        names = archive.getnames()
    assert {"constraints.txt", "deploy/install.sh", "server/slipstream_server/cli/main.py"} <= {
        *names
    }
    assert not [name for name in names if name.startswith(".") or "__pycache__" in name]


def test_up_is_on_demand_unless_told_and_names_the_place_in_every_call(cloud):
    cloud.succeeds("up", "--type", "v6e-4", "--zone", "us-east5-b", "--project", "p", "--name", "n")
    assert cloud.vm == ["READY", "v6e-4", ""]
    assert (cloud.calls[1]["names"], cloud.calls[1]["version"]) == (["n"], "v2-alpha-tpuv6e")
    assert {(call["zone"], call["project"]) for call in cloud.calls} == {("us-east5-b", "p")}


@pytest.mark.parametrize(
    ("chips", "exists"), [(16, False), pytest.param(32, True, marks=pytest.mark.slow)]
)
def test_up_installs_on_every_host_of_a_slice_and_restarts_the_first_last(cloud, chips, exists):
    cloud.set(["READY", f"v5litepod-{chips}", ""] if exists else None)
    words = [] if exists else ["--type", f"v5litepod-{chips}", "--model", "a/b"]
    output = cloud.succeeds("up", *words, HF_TOKEN=TOKEN)
    ranks = list(map(str, range(chips // 4)))
    assert [call["worker"] for call in cloud.calls if call["verb"] == "scp"] == ranks
    told = [x for x in cloud.calls if x["verb"] == "ssh" and "tar -xzf" not in x["command"]]
    asked = told.pop(1)
    assert (asked["worker"], asked["command"]) == ("0", f"{SERVICE} secret")
    assert "made-up-secret" not in output + str([(x["argv"], x["environ"]) for x in cloud.calls])
    for rank, call in zip(ranks, told, strict=False):
        assert (call["worker"], call["stdin"]) == (rank, "made-up-secret\n" * (rank != "0") + TOKEN)
        assert ("--secret-stdin" in call["command"]) == (rank != "0")
        assert f"--slice {len(ranks)} {rank} 10.128.0.7" in call["command"]
    assert [(call["worker"], call["command"]) for call in told[len(ranks) : -3]] == [
        ("0", f"{SERVICE} stop"),
        *((rank, f"{SERVICE} restart") for rank in ranks[1:]),
    ]
    assert (told[-3]["worker"], cloud.commands[-3]) == (None, f"{SERVICE} restart 3600")
    cloud.succeeds("logs", "--worker", 3)
    assert cloud.calls[-1]["worker"] == "3"


def test_the_servers_flags_cross_ssh_unchanged(cloud):
    flags = ["--served-model-name", """it's a "$(name)" & more""", "--x="]
    cloud.succeeds("up", "--model", "a/b", "--", *flags)
    assert shlex.split(installation(cloud)["command"])[-4:] == ["a/b", *flags]


@pytest.mark.parametrize("source", ["variable", "file"])
def test_secrets_show_in_no_command_variable_or_output(cloud, source):
    if source == "file":
        (cloud.folder / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
        output = cloud.succeeds("up", "--hf-token-file", "token")
    else:
        output = cloud.succeeds("up", HF_TOKEN=TOKEN)
    assert installation(cloud)["stdin"] == TOKEN
    assert installation(cloud)["command"].endswith("--hf-token-stdin")
    seen = output + str([(call["argv"], call["environ"]) for call in cloud.calls])
    assert TOKEN not in seen
    assert "made-up-key" not in seen


@pytest.mark.parametrize(("state", "first"), [("READY", []), ("STOPPED", ["start"])])
def test_up_upgrades_a_vm_that_exists(cloud, state, first):
    cloud.set([state, *READY[1:]])
    cloud.succeeds("up")
    assert cloud.verbs == ["describe", *first, "scp", *["ssh"] * 5]
    assert installation(cloud)["command"].endswith("install.sh")  # So the VM keeps its model.


@pytest.mark.parametrize(
    ("state", "arguments", "cause", "billed"),
    [
        ("READY", ["--type", "v5litepod-4"], "exists as a v5litepod-8", True),
        ("READY", ["--spot"], "is not a spot VM", True),
        ("CREATING", [], "Try again once it is READY", True),
        ("PREEMPTED", [], "cannot be started again", False),
    ],
)
def test_up_leaves_alone_a_vm_that_will_not_do(cloud, state, arguments, cause, billed):
    cloud.set([state, *READY[1:]])
    output = cloud.fails("up", *arguments)
    assert cause in output
    assert ("still being billed" in output) == billed
    assert DOWN in output
    assert cloud.verbs == ["describe"]


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (NO_QUOTA, "lacks on-demand quota for a v5litepod-1"),
        (NO_CAPACITY, "us-west4-a has no capacity"),
        ("INVALID_ARGUMENT: no such network", "Its reason is above"),
    ],
)
def test_a_refused_vm_is_explained_and_not_said_to_be_billed(cloud, error, advice):
    cloud.set(errors={"create": error})
    output = cloud.fails("up")
    assert error in output
    assert advice in output
    assert "nothing is being billed" in output
    assert DOWN not in output
    assert cloud.verbs == ["describe", "create", "describe"]


@pytest.mark.slow
@pytest.mark.parametrize("step", ["create", "scp", "install.sh", "restart", " key", "example"])
def test_a_failed_up_says_that_the_vm_is_billed(cloud, step):
    cloud.set(errors={step: "broken"}, left_by_failure=READY)
    output = cloud.fails("up")
    assert "being billed. To delete it:" in output
    assert output.rstrip().endswith(DOWN)
    assert "curl" not in output


@pytest.mark.parametrize(
    ("step", "name"), [("create", "SIGINT"), ("install.sh", "SIGTERM"), ("restart", "SIGHUP")]
)
def test_an_interrupted_up_says_that_the_vm_is_billed(cloud, step, name):
    cloud.set(signals={step: name})
    result = cloud.run("up")
    assert result.returncode in (130, 143)
    assert "being billed. To delete it:" in result.stdout
    assert result.stdout.rstrip().endswith(DOWN)


def test_gcloud_can_ask_nothing_unseen_and_takes_no_token_for_an_answer(cloud):
    cloud.set(["STOPPED", *READY[1:]])
    cloud.succeeds("up", HF_TOKEN=TOKEN)
    cloud.succeeds("down", "--yes")
    cloud.set(errors={"create": "broken"})
    cloud.fails("up")
    assert {*cloud.verbs} == {"describe", "start", "create", "delete", "ssh", "scp"}
    # These two keep the terminal, where the first one asks for a new key's passphrase.
    assert {x["verb"] for x in cloud.calls if not x["quiet"]} == {"ssh", "scp"}
    assert {x["quiet"] for x in cloud.calls if x["stdin"]} == {True}


def test_a_failed_look_up_is_not_taken_for_no_vm(cloud):
    cloud.set(errors={"describe": "PERMISSION_DENIED: Cloud TPU API has not been used"})
    assert "API has not been used" in cloud.fails("up")
    assert cloud.verbs == ["describe"]


@pytest.mark.parametrize(
    ("arguments", "command"),
    [
        ("status", f"{SERVICE} status"),
        ("doctor", f"{SERVICE} doctor"),
        ("bench -- --num-prompts 4", f"{SERVICE} bench --num-prompts 4"),
        (
            "logs --follow -- --since today",
            "sudo journalctl --unit slipstream --no-pager --lines 200 --follow --since today",
        ),
    ],
)
def test_a_verb_runs_its_command_on_the_vm_and_shares_its_fate(cloud, arguments, command):
    cloud.set(READY)
    assert "said the VM" in cloud.succeeds(*arguments.split())
    assert cloud.calls[-1]["command"] == command
    cloud.set(READY, errors={"ssh": "broken"})
    assert "billed" not in cloud.fails(*arguments.split())


def test_status_shows_a_preempted_vm(cloud):
    cloud.set(["PREEMPTED", "v5litepod-8", "True"])
    assert cloud.fails("status") == "slipstream in us-west4-a: PREEMPTED, v5litepod-8, spot\n"
    assert "is PREEMPTED" in cloud.fails("logs")


def test_bench_brings_its_result_home(cloud):
    cloud.set(READY)
    (cloud.folder / "home/slipstream-bench.json").write_text("{}")
    cloud.succeeds("bench", "--out", "at 12:00.json")
    assert cloud.calls[2]["command"].endswith("bench --out slipstream-bench.json")
    assert (cloud.folder / "at 12:00.json").read_text() == "{}"


def test_a_failed_bench_comes_home_beside_the_good_result(cloud):
    cloud.set(READY, errors={"service.sh bench": "a request failed"})
    (cloud.folder / "home/slipstream-bench.json").write_text("{}")
    good = (DEPLOY.parent / "tests/samples/result-v2.json").read_bytes()
    (out := cloud.folder / "out.json").write_bytes(good)
    assert "What it measured is in" in cloud.fails("bench", "--out", out)
    assert out.read_bytes() == good
    assert [path.read_text() for path in cloud.folder.glob("out.partial-*.json")] == ["{}"]


def test_bench_replaces_only_a_result_and_keeps_its_mode(cloud):
    cloud.set(READY)
    (cloud.folder / "home/slipstream-bench.json").write_text("{}")
    (out := cloud.folder / "out.json").write_text('{"prompt": "a data set"}')
    assert "is no result" in cloud.fails("bench", "--out", out)
    assert cloud.calls == [] and "a data set" in out.read_text()
    out.write_bytes((DEPLOY.parent / "tests/samples/result-v2.json").read_bytes())
    out.chmod(0o600)
    cloud.succeeds("bench", "--out", out)
    assert (out.read_text(), out.stat().st_mode & 0o777) == ("{}", 0o600)


def test_tunnel_binds_both_ports_to_loopback_and_fetches_the_key(cloud):
    cloud.set(READY)
    cloud.succeeds("tunnel", "--port", 8001)
    forwards = "-L 127.0.0.1:8001:127.0.0.1:8000 -L 127.0.0.1:9000:127.0.0.1:9000"
    assert " ".join(cloud.calls[-1]["ssh"]).endswith(forwards)
    assert (cloud.keys / "api-key").read_text() == "made-up-key\n"


@pytest.mark.parametrize("answer", ["", "\n", "n\n", "yesterday\n"])
def test_down_deletes_nothing_without_a_yes(cloud, answer):
    cloud.set(READY)
    assert "Delete slipstream (v5litepod-8, us-west4-a)" in cloud.fails("down", stdin=answer)
    assert cloud.vm == READY


@pytest.mark.parametrize(("arguments", "answer"), [([], "y\n"), ([], "Yes\r\n"), (["--yes"], "")])
def test_down_deletes_the_vm_and_its_key(cloud, arguments, answer):
    cloud.set(READY)
    cloud.keys.mkdir(parents=True)
    cloud.succeeds("down", *arguments, stdin=answer)
    assert cloud.vm is None
    assert not cloud.keys.exists()


@pytest.mark.parametrize("verb", ["status", "logs", "tunnel", "bench", "doctor", "down"])
def test_a_verb_needs_its_vm(cloud, verb):
    assert "there is no VM named slipstream in us-west4-a" in cloud.fails(verb)


@pytest.mark.parametrize("arguments", ["up", "status", "logs", "tunnel", "bench", "down --yes"])
def test_a_dry_run_prints_what_a_real_one_does(cloud, arguments):
    def words(argv):  # The archive's folder and the run's name are new each time.
        argv = [re.sub(r"\d{8}-\d{6}-\d+", "RUN", word) for word in argv]
        return [word.rpartition("/")[2] if word.endswith(".gz") else word for word in argv]

    cloud.set(None if arguments == "up" else READY)
    output = cloud.succeeds(*arguments.split(), "--dry-run", HF_TOKEN=TOKEN)
    assert cloud.calls == []
    assert not cloud.keys.exists()
    assert TOKEN not in output and "To delete it" not in output
    cloud.succeeds(*arguments.split(), HF_TOKEN=TOKEN)
    printed = [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("gcloud")]
    assert list(map(words, printed)) == [words(call["argv"]) for call in cloud.calls]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sideways", "no such verb"),
        ("up --zone", "--zone needs a value"),
        ("up --zone us-west4", "is not a zone"),
        ("up --name My_VM", "--name My_VM"),
        ("up --type v5litepod-16", "too small to split"),
        ("up --type v5litepod-64", "is not v5litepod-1, -4, -8, -16 or -32"),
        ("up --timeout 1h", "not a number of seconds"),
        ("up --hf-token-file nowhere", "cannot read nowhere"),
        ("up --hf-token-file calls", "calls is empty"),
        ("up --hf-token-file cloud.json", "holds more than a token"),
        ("up --model ./home", "is on this machine"),
        ("up --quantization int8", "up does not take --quantization"),
        ("up -- --quantization int8", "give --model too"),
        ("up --model a/b -- --api-key=k", "would show in command lines"),
        ("up --model a/b -- --slice-secret=k", "would show in command lines"),
        ("up --model a/b -- --port 80", "ports are fixed"),
        ("up --model a/b -- --ssl-certfile /etc/a.pem", "Add TLS by a proxy"),
        ("up --model a/b -- --host=10.0.0.1", "--host must be"),
        ("up --model a/b -- --nnodes=4", "--type sets --nnodes"),
        ("up --model a/b -- --api_key k", "would show in command lines"),
        ("up --model a/b -- -n 4", "--type sets --nnodes"),
        ("up --model a/b -- --no_api_key", "always has an API key"),
        ("up --model a/b -- --config a.yaml", "Give them as flags"),
        ("qualify --out cloud.json", "exists, and would be lost"),
        ("qualify --out nowhere/a.json", "cannot be written"),
        ("qualify --model a/b", "qualify does not take --model"),
        ("tunnel --port 70000", "70000 is not a port"),
        ("bench --out nowhere/a.json", "cannot be written"),
        ("down --spot", "down does not take --spot"),
    ],
)
def test_a_mistake_ends_in_one_line_before_any_call(cloud, arguments, cause):
    (line,) = cloud.fails(*arguments.split()).splitlines()
    assert cause in line
    assert cloud.calls == []


def test_a_missing_zone_or_gcloud_is_named(cloud):
    assert "give --zone" in cloud.fails("up", CLOUDSDK_COMPUTE_ZONE="")
    (cloud.folder / "bin/gcloud").unlink()
    assert "gcloud is not installed" in cloud.fails("up")
