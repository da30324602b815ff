"""Deploys for real to a scratch folder, from Python 3.10. `make test-deploy` runs this, as root.

gcloud, sudo, systemctl, journalctl and the check on the user's machine are stand-ins.
All else is what a VM would run: the upload, the installer, and the unit's command, on CPU and as a
user made for it. The installer adds the `tpu` extra only if libtpu is installed for these tests.
The tests are steps of one story, and run in order.

This leaves untested the TPU VM's image, installing with apt, uv's download of Python, and all that
needs a running systemd: restarts, the journal, access to the chips, huge pages, locked memory and
the private /tmp.
"""

import fcntl
import json
import os
import pwd
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.conftest import HAS_LIBTPU
from tests.deploy.cloud import DEPLOY, Cloud, write_script, write_stand_in
from tests.support.live import wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAME = """it's "100%" $HOME & \\more"""  # Each of these means something to a shell or a unit.
FLAGS = ["--quantization", "int8", "--max-num-batched-tokens", "8", "--served-model-name", NAME]
TOKEN = "hf_madeUpForThisTest"
USER = f"slipstream-check-{os.getpid()}"
# The real qualify takes minutes, and has its own tests. Here only its parser runs.
SUDO = """if [[ $1 == */qualify.sh ]]; then
  bench=${1%/deploy/*}/.venv/bin/slipstream-bench
  mv "$bench" "$bench-real" && cp "$CLOUD/bench" "$bench"
fi
exec "$@" """
BENCH = """set -e
"$0-real" "$@" --help >/dev/null
curl --silent --noproxy '*' http://127.0.0.1:{port}/health && exit 3
id -un >"$3"
exit 1"""
UV = Path(sys.executable).with_name("uv")


def output_of(*command, **more):
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, **more)


def inherited(pattern):
    return {name: value for name, value in os.environ.items() if re.fullmatch(pattern, name, re.I)}


def python_3_10(folder):
    if shutil.which("micromamba"):
        create = ["create", "-qy", "-r", folder / "mamba", "-p", folder / "env"]
        output_of("micromamba", *create, "-c", "conda-forge", "python=3.10", "pip")
        return folder / "env/bin/python3.10"
    output_of(UV, "python", "install", "--no-bin", "--install-dir", folder, "3.10")
    return next(folder.glob("*/bin/python3.10"))


def free_ports():
    with socket.socket() as one, socket.socket() as other:
        one.bind(("127.0.0.1", 0))
        other.bind(("127.0.0.1", 0))
        return one.getsockname()[1], other.getsockname()[1]


class Vm(Cloud):
    def __init__(self, folder):
        super().__init__(folder)
        self.root = folder / "root"
        self.unit = self.root / "etc/systemd/system/slipstream.service"
        self.environment = self.root / "etc/slipstream/environment"
        self.current = self.root / "opt/slipstream/current"
        self.port, grpc_port = free_ports()

        tools = folder / "vm-bin"
        write_stand_in(tools, "systemctl")
        write_script(tools / "journalctl", f'exec tail -qn0 -F "{folder}/journal" 2>/dev/null')
        write_script(tools / "sudo", SUDO)
        (tools / "python3").symlink_to(python_3_10(folder / "python"))
        network = inherited(r"HF_HUB_(DISABLE_XET|.*TIMEOUT)|SSL_CERT_.*|.*_CA_BUNDLE|.*_PROXY")
        self.variables = network | inherited(r"HOME|XDG_CACHE_HOME|PIP_.*|UV_.*")
        self.variables |= {
            "PATH": f"{tools}:/usr/sbin:/usr/bin:/sbin:/bin",
            "CLOUD": str(folder),
            "UNIT": str(self.unit),
        }
        assignments = shlex.join(f"{name}={value}" for name, value in self.variables.items())
        options = f"--prefix {self.root} --user {USER}" + " --extra tpu" * HAS_LIBTPU
        write_script(
            folder / "shell",
            f"""cd {folder}/home
            command=${{1/ \\/opt/ {self.root}/opt}}
            exec /usr/bin/env -i {assignments} \\
              bash -c "${{command/install.sh/install.sh {options}}}" """,
        )

        settings = network | {
            "SLIPSTREAM_PORT": self.port,
            "SLIPSTREAM_GRPC_PORT": grpc_port,
            "SLIPSTREAM_DEVICE": "cpu",
            "TPU_SKIP_MDS_QUERY": 1,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,  # The made-up token is stored, and never sent.
        }
        self.environment.parent.mkdir(parents=True)
        lines = "".join(f"{name}={value}\r\n" for name, value in settings.items())
        self.environment.write_text(f"\ufeff{lines}")  # As Notepad would save it.

    @property
    def server(self):
        return psutil.Process(int((self.folder / "pid").read_text()))

    @property
    def key(self):
        return (self.keys / "api-key").read_text().strip()

    def stop(self):
        output_of(self.folder / "vm-bin/systemctl", "stop", env=self.variables)

    def curl(self):
        """Runs the line that `up` printed. No tunnel is needed, so the port is the VM's."""
        (line,) = [line for line in self.said.splitlines() if line.startswith("  curl ")]
        line = line.replace(":8000/", f":{self.port}/")
        return json.loads(output_of("bash", "-c", f"{line} --silent --noproxy '*'"))


@pytest.fixture(scope="module")
def vm():
    assert os.geteuid() == 0, "this makes a user, so it needs root"
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        vm = Vm(Path(folder))
        try:
            vm.said = vm.succeeds("up", "--model", MODEL, "--", *FLAGS, HF_TOKEN=TOKEN)
            yield vm
        finally:
            vm.stop()
            subprocess.run(["userdel", USER], env=vm.variables)


def test_python_3_10_is_replaced(vm):
    assert re.search(r"Python 3\.10\.\d+ is too old", vm.said)


@pytest.mark.libtpu
def test_libtpu_is_the_pinned_one(vm):
    (folder,) = vm.current.glob(".venv/lib/python3.*/site-packages/libtpu-*.dist-info")
    pin = folder.name.removesuffix(".dist-info").replace("-", "==")
    assert pin in (DEPLOY.parent / "constraints.txt").read_text().split()


def test_systemd_accepts_the_unit_and_reads_its_command_as_meant(vm):
    assert output_of("systemd-analyze", "verify", vm.unit) == ""
    dump = output_of("systemd-analyze", "verify", vm.unit, env={"SYSTEMD_LOG_LEVEL": "debug"})
    (line,) = re.findall(r"Command Line: (.*slipstream serve .*)", dump)
    # systemd prints it quoted for a shell, and leaves $$ to be undone when it starts the command.
    words = output_of("bash", "-c", f"printf '%s\\n' {line}").replace("$$", "$").splitlines()
    assert words[2:] == [MODEL, *FLAGS]


def test_the_unit_readies_the_chips_as_root_at_each_start(vm):
    (command,) = re.findall(r"^ExecStartPre=-\+(.*)", vm.unit.read_text(), re.MULTILINE)
    (vm.root / "dev/vfio").mkdir(parents=True)
    (chip := vm.root / "dev/vfio/0").touch()
    output_of(*command.split(), vm.root)  # The last word keeps it from this machine's own files.
    assert chip.group() == USER


def test_the_curl_line_gets_an_answer_from_the_services_user(vm):
    answer = vm.curl()
    assert answer["model"] == NAME
    assert "slipstream" in answer["choices"][0]["message"]["content"].lower()
    assert vm.server.uids().effective == pwd.getpwnam(USER).pw_uid != 0


def test_the_secrets_are_in_the_servers_environment_and_nowhere_else(vm):
    assert re.fullmatch(r"[0-9a-f]{48}", vm.key)
    assert vm.server.environ()["HF_TOKEN"] == TOKEN
    assert vm.environment.stat().st_mode & 0o777 == 0o600
    processes = [vm.server, *vm.server.children(recursive=True)]
    seen = [vm.said, vm.unit.read_text(), (vm.folder / "journal").read_text()]
    seen += [process.cmdline() for process in processes] + [call["argv"] for call in vm.calls]
    assert vm.key not in str(seen)
    assert TOKEN not in str(seen)


def test_status_doctor_and_bench(vm):
    assert "The server is ready." in vm.succeeds("status")
    findings = vm.succeeds("doctor")
    assert f"{vm.root}/var/lib/slipstream/cache/huggingface/hub" in findings
    assert "found in HF_TOKEN" in findings
    load = ["--num-prompts", 2, "--input-len", 8, "--output-len", 4]
    vm.succeeds("bench", "--out", "result.json", "--", *load)
    assert json.loads((vm.folder / "result.json").read_text())["format_version"] == 3


def test_a_repeated_bench_waits_for_the_first(vm):
    command = [vm.current / "deploy/service.sh", "bench", "--help"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (vm.root / "opt/slipstream/bench.lock").open("w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        second = subprocess.Popen(command, env=vm.variables, **pipes)
        assert second.stdout.readline() == "Waiting for an earlier bench to end.\n"
    assert "Usage" in second.communicate()[0]


def test_a_refused_upgrade_leaves_the_server_alone(vm):
    before = vm.server, vm.current.resolve(), vm.unit.read_text()
    said = vm.fails("up", "--model", MODEL, "--no-check", "--", "--quantization", "int3")
    assert re.search("slipstream: error: .*int3", said)
    assert "nothing was changed" in said
    assert (vm.server, vm.current.resolve(), vm.unit.read_text()) == before


def test_an_upgrade_drains_and_keeps_the_model_and_the_secrets(vm):
    server, release, key = vm.server, vm.current.resolve(), vm.key
    vm.said = vm.succeeds("up")
    assert (vm.folder / "exit_status").read_text() == "0"
    assert vm.server != server
    assert list(release.parent.iterdir()) == [vm.current.resolve()] != [release]
    assert (vm.key, vm.server.environ()["HF_TOKEN"]) == (key, TOKEN)
    assert vm.curl()["model"] == NAME


def test_qualify_borrows_the_chips_and_leaves_the_service_as_it_was(vm):
    write_script(vm.folder / "bench", BENCH.format(port=vm.port))
    server, before = vm.server, (vm.current.resolve(), vm.unit.read_text())
    assert "a stage failed" in vm.fails("qualify", "--quick", "--out", "qualify.json")
    assert (vm.folder / "qualify.json").read_text() == f"{USER}\n"
    assert (vm.current.resolve(), vm.unit.read_text()) == before
    assert vm.server != server


def test_a_later_host_of_a_slice_is_left_waiting_for_the_first(vm):
    before, (port, _) = vm.environment.read_bytes(), free_ports()
    vm.environment.write_bytes(before + f"SLIPSTREAM_MASTER_PORT={port}\n".encode())
    options = ["--prefix", vm.root, "--user", USER, "--slice", "3", "2", "127.0.0.1"]
    options += ["--secret-stdin", "--hf-token-stdin"]
    output_of(DEPLOY / "install.sh", *options, env=vm.variables, input=f"shared\r\n{TOKEN}")
    assert output_of(vm.current / "deploy/service.sh", "secret", env=vm.variables) == "shared\n"
    output_of(vm.current / "deploy/service.sh", "restart", env=vm.variables)
    waiting = f"Waiting for host 0 at 127.0.0.1:{port + 1}"
    wait_until(lambda: waiting in (vm.folder / "journal").read_text(), 120)
    assert [vm.server.environ()[x] for x in ("SLIPSTREAM_SLICE_SECRET", "HF_TOKEN")] == [
        "shared",
        TOKEN,
    ]
    assert "this is host 2 of a slice" in vm.fails("status")
    output_of(vm.current / "deploy/service.sh", "stop", env=vm.variables)
    vm.environment.write_bytes(before)


def test_a_server_that_cannot_start_fails_the_wait_with_its_log(vm):
    with vm.environment.open("a") as environment:
        environment.write("SLIPSTREAM_MAX_NUM_SEQS=many\n")
    command = [vm.current / "deploy/service.sh", "restart"]
    result = subprocess.run(command, env=vm.variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert "ended before it was ready" in result.stderr
    assert "'many' is not a valid integer" in result.stdout
    assert "the server is not ready" in vm.fails("status")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--quantization", "int8"], "MODEL goes before its flags"),
        (["--user", "Not a name"], "is not a user name"),
        (["--aside", MODEL], "takes no MODEL"),
        (["--hf-token-stdin"], "holds no hub token"),
        ([MODEL, "--api-key", "k"], "would show the key"),
        ([MODEL, "--port=80"], "set ports in"),
        ([MODEL, "--host", "vm.invalid"], "--host must be"),
        (["--slice", "4", "one", "h"], "not a count, a rank and an address"),
        (["--slice", "4", "1", "h"], "needs host 0's secret"),
        (["--slice", "4", "1", "h", "--secret-stdin"], "holds no secret"),
        ([MODEL, "--slice-secret", "k"], "would show the secret"),
        ([MODEL, "--no-api-key"], "always has an API key"),
        ([MODEL, "--nnodes", "4"], "use --slice"),
        ([MODEL, "a\nb"], "line break"),
    ],
)
def test_the_installer_names_a_mistake_before_it_writes(tmp_path, arguments, cause):
    command = [DEPLOY / "install.sh", "--prefix", tmp_path, "--user", USER, *arguments]
    result = subprocess.run(command, input="", capture_output=True, text=True)
    assert result.returncode != 0
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())
