"""`tpu.sh qualify`, and then qualify.sh and chips.sh on a made-up VM."""

import fcntl
import os
import shutil
import signal
import subprocess

import pytest

from tests.deploy.cloud import DEPLOY, Cloud, write_script

READY = ["READY", "v5litepod-8", ""]
DOWN = "tpu.sh down --name slipstream --zone us-west4-a"
SUDO = """echo "${1##*/} ${*: -1}" >>"$CLOUD/ran"
[[ $1 == */qualify.sh ]] || exit 0
echo working
[[ ! $SLOW ]] || for _ in {1..3000}; do [[ -e $CLOUD/repeated ]] || sleep 0.02; done
[[ $CRASH ]] || echo measured >"$2"
exit "${STATUS:-0}" """


@pytest.fixture
def cloud(tmp_path):
    cloud = Cloud(tmp_path)
    cloud.give_a_shell(SUDO)
    return cloud


def ran(cloud):
    return (cloud.folder / "ran").read_text().splitlines()


def test_it_makes_a_vm_runs_once_over_a_dropped_link_and_brings_the_file_home(cloud):
    cloud.set(drops={"qualify.sh": "midway"})
    output = cloud.succeeds(
        "qualify", "--type=v6e-4", "--spot", "--minutes=9", SLOW="1", HF_TOKEN="hf_x"
    )
    assert cloud.vm == ["READY", "v6e-4", "True"]
    assert ran(cloud) == ["install.sh --aside", "qualify.sh 9"]
    (file,) = cloud.folder.glob("qualify-*.json")
    assert file.read_text() == "measured\n" and file.name in output
    assert "still being billed" in output and output.rstrip().endswith(DOWN)
    assert "hf_x" not in str(cloud.calls)


def test_a_failed_run_comes_home_if_it_wrote_anything(cloud):
    cloud.set(READY)
    assert "without writing its file" in cloud.fails("qualify", STATUS="1", CRASH="1")
    assert "a stage failed" in cloud.fails("qualify", "--out", "at 12:00.json", STATUS="1")
    assert (cloud.folder / "at 12:00.json").read_text() == "measured\n"
    assert len(ran(cloud)) == 4
    assert not list(cloud.keys.iterdir())  # So the next one is a new run.


@pytest.mark.slow
def test_a_run_outlives_the_link_and_the_next_call_fetches_it(cloud):
    cloud.set(READY, drops={"qualify.sh": "lost"})
    assert "To fetch its file: " in cloud.fails("qualify", "--quick", SLOW="1")
    (cloud.folder / "repeated").touch()
    cloud.set(READY)
    assert "starts no other" in cloud.succeeds("qualify", "--out", "a.json")
    assert (cloud.folder / "a.json").read_text() == "measured\n"
    assert ran(cloud) == ["install.sh --aside", "qualify.sh --quick"]


def test_neither_a_slice_nor_a_dry_run_makes_anything(cloud):
    assert "runs on one host" in cloud.fails("qualify", "--type", "v5litepod-16")
    assert "from 1 to 999" in cloud.fails("qualify", "--minutes", "1h")
    assert "qualify.sh" in cloud.succeeds("qualify", "--dry-run")
    assert cloud.verbs == ["describe"]
    assert not cloud.keys.exists() and not list(cloud.folder.glob("qualify-*"))


class Vm:
    def __init__(self, root):
        self.root, self.aside = root, root / "opt/slipstream/aside"
        self.huge_pages = root / "sys/kernel/mm/transparent_hugepage/enabled"
        for folder in (self.huge_pages.parent, root / "dev/vfio", root / "var/lib/slipstream"):
            folder.mkdir(parents=True)
        self.huge_pages.write_text("madvise\n")
        (root / "events").touch()
        shutil.copytree(DEPLOY, self.aside / "deploy")
        script = '[[ $1 == show ]] && echo "$STATE" || echo "$1" >>"$EVENTS"'
        write_script(root / "bin/systemctl", script)

    @property
    def events(self):
        return (self.root / "events").read_text().split()

    def qualify(self, state, bench):
        write_script(self.aside / ".venv/bin/slipstream-bench", f'echo run >>"$EVENTS"\n{bench}')
        env = {"PATH": f"{self.root}/bin:{os.environ['PATH']}", "STATE": state}
        return subprocess.Popen(
            [self.aside / "deploy/qualify.sh", "out.json"],
            env=env | {"EVENTS": self.root / "events"},
            cwd=self.root,
            stdout=subprocess.PIPE,
            text=True,
        )


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="qualify.sh refuses any other user")


@needs_root
@pytest.mark.parametrize(
    ("state", "status", "events"),
    [
        ("active", 1, ["stop", "run", "start"]),
        ("activating", 0, ["stop", "run", "start"]),
        ("inactive", 0, ["run"]),
    ],
)
def test_only_a_server_that_was_running_is_started_again(tmp_path, state, status, events):
    vm = Vm(tmp_path)
    (tmp_path / "dev/vfio/0").touch()
    process = vm.qualify(state, f'cat {vm.huge_pages} >"$3"; exit {status}')
    process.communicate()
    assert (process.returncode, vm.events) == (status, events)
    assert (tmp_path / "out.json").read_text() == "always\n"


@needs_root
def test_a_run_that_is_ended_lets_go_of_the_chips_before_the_server_starts(tmp_path):
    bench = """trap 'trap "" TERM; sleep 0.1; echo ended >>"$EVENTS"; exit' TERM
    sleep 0.5  # `timeout` passes a signal on only once its own fork has returned.
    echo running; for _ in {1..600}; do sleep 0.1; done"""
    process = (vm := Vm(tmp_path)).qualify("active", bench)
    assert "running\n" in iter(process.stdout.readline, "")
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert vm.events == ["stop", "run", "ended", "start"]


@needs_root
def test_a_second_run_touches_nothing(tmp_path):
    vm = Vm(tmp_path)
    with (tmp_path / "opt/slipstream/lock").open("w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        (process := vm.qualify("active", "")).communicate()
    assert (process.returncode, vm.events) == (1, [])


@pytest.mark.parametrize(
    ("node", "pages", "mode"), [("0", "always", 0o664), ("vfio", "madvise", 0o604)]
)
def test_only_a_machine_with_chips_is_changed(tmp_path, node, pages, mode):
    vm = Vm(tmp_path)
    (file := tmp_path / "dev/vfio" / node).touch()
    file.chmod(0o604)
    subprocess.run([DEPLOY / "chips.sh", str(os.getegid()), tmp_path], check=True)
    assert (vm.huge_pages.read_text().strip(), file.stat().st_mode & 0o777) == (pages, mode)
