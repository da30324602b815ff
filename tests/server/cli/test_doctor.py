"""`slipstream doctor` on made-up machines."""

import dataclasses
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from slipstream_engine.errors import SetupError
from slipstream_server.cli.doctor import doctor
from slipstream_server.cli.doctor_checks import System, examine

TOKEN = "hf_madeUpForThisTest"
TOKEN_FILE = "home/.cache/huggingface/token"


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def install(root, name, version, *requirements):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requirements)]
    write(root / f"site/{name}-0.dist-info/METADATA", "\n".join(lines))


def hold(root, pid, path):
    write(root / f"proc/{pid}/comm", "python3\n")
    write(root / f"proc/{pid}/cmdline", f"python3\0--api-key\0{TOKEN}")
    (root / f"proc/{pid}/fd").mkdir()
    (root / f"proc/{pid}/fd/7").symlink_to(path)


@pytest.fixture
def vm(tmp_path):
    """A healthy v5e-4."""
    for index, device in enumerate(["0x0063"] * 4 + ["0x0042"]):  # The last is a network card.
        write(tmp_path / f"sys/bus/pci/devices/{index}/vendor", "0x1ae0\n")
        write(tmp_path / f"sys/bus/pci/devices/{index}/device", f"{device}\n")
    for node in [0, 1, 2, 3, "vfio"]:
        write(tmp_path / f"dev/vfio/{node}")
    hold(tmp_path, 1, "/dev/null")
    write(tmp_path / "sys/kernel/mm/transparent_hugepage/enabled", "[always] madvise never\n")
    write(tmp_path / "bin/g++", mode=0o755)
    install(tmp_path, "jax", "0.10.2", 'libtpu==0.0.42.*; extra == "tpu"')
    install(tmp_path, "libtpu", "0.0.42.1")
    return System(
        root=tmp_path,
        environ={"HOME": "/home", "PATH": str(tmp_path / "bin")},
        python=(3, 11, 7),
        locked_memory=resource.RLIM_INFINITY,
        package_folders=[str(tmp_path / "site")],
        may_write=lambda path: bool(path.stat().st_mode & 0o200),  # Root passes os.access.
        free_bytes=lambda _: 80 * 2**30,
    )


def trouble(machine):
    """The only finding that is not ok, as one line."""
    ((subject, finding),) = [pair for pair in examine(machine).items() if pair[1].level != "ok"]
    assert finding.remedy
    return f"{finding.level} {subject}: {finding.fact}"


def with_variables(machine, **variables):
    return dataclasses.replace(machine, environ=machine.environ | variables)


def test_a_chip_without_a_node_is_noticed(vm):
    vm.at("/dev/vfio/2").unlink()
    assert trouble(vm).startswith("fail Device access: only 3 of the 4 chips")


def test_a_healthy_vm_passes(vm):
    findings = examine(vm)
    assert {finding.level for finding in findings.values()} == {"ok"}
    assert findings["TPU chips"].fact == "4 on the PCI bus"
    assert findings["libtpu"].fact == "0.0.42.1, with JAX 0.10.2"


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda r: shutil.rmtree(r / "dev"), "fail Device access: no chip has a node"),
        (lambda r: (r / "dev/vfio/2").chmod(0), "fail Device access: this user cannot open /dev"),
        (lambda r: (r / "dev/vfio/vfio").chmod(0), "cannot open /dev/vfio/vfio"),
        (lambda r: hold(r, 42, "/dev/vfio/3"), "warn Chip holders: held by process 42 (python3)"),
        (lambda r: shutil.rmtree(r / "site/libtpu-0.dist-info"), "fail libtpu: libtpu is not"),
        (lambda r: install(r, "libtpu", "0.0.421"), "JAX 0.10.2 is built for 0.0.42"),
        (lambda r: (r / "tmp/tpu_logs").mkdir(0o555, parents=True), "fail libtpu's logs"),
        (lambda r: write(r / "tmp/tpu_logs"), "fail libtpu's logs"),
        (
            lambda r: write(r / "tmp/libtpu_lockfile"),
            "warn libtpu's lock: /tmp/libtpu_lockfile was",
        ),
        (lambda r: write(r / "tmp/libtpu_lockfile", mode=0o444), "fail libtpu's lock"),
        (
            lambda r: write(r / "sys/kernel/mm/transparent_hugepage/enabled", "always [madvise]"),
            "warn Huge pages",
        ),
        (lambda r: (r / "home").mkdir(0o555), "warn Free disk: this user cannot download"),
        (lambda r: write(r / TOKEN_FILE, f"\ufeff{TOKEN}"), "has a byte-order mark"),
        (lambda r: (r / TOKEN_FILE).mkdir(parents=True), "warn Hub token: cannot read"),
    ],
)
def test_each_fault_in_the_tree_is_found(vm, damage, expected):
    damage(vm.root)
    assert expected in trouble(vm)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"locked_memory": 65536}, "warn Locked memory: limited to 64 KiB"),
        ({"python": (3, 10, 12)}, "fail Python: 3.10.12"),
        ({"free_bytes": lambda _: 5 * 2**30}, "warn Free disk: 5.0 GiB"),
        ({"free_bytes": lambda _: 2**29}, "fail Free disk: 0.5 GiB"),
    ],
)
def test_each_limit_is_found(vm, change, expected):
    assert expected in trouble(dataclasses.replace(vm, **change))


def test_a_lock_in_use_is_not_called_stale(vm):
    write(vm.root / "tmp/libtpu_lockfile")
    hold(vm.root, 9, "/tmp/libtpu_lockfile")
    assert trouble(vm) == "warn libtpu's lock: held by process 9 (python3)"


def test_the_log_folder_follows_its_variable(vm):
    (vm.root / "tmp/tpu_logs").mkdir(0o555, parents=True)
    assert examine(with_variables(vm, TPU_LOG_DIR="/home/logs"))["libtpu's logs"].level == "ok"


def test_hidden_processes_are_owned_up_to(vm, monkeypatch):
    def refuse(path):
        raise PermissionError(path)

    monkeypatch.setattr(Path, "iterdir", refuse)
    assert "sudo fuser" in examine(vm)["Chip holders"].remedy


def test_a_compiler_matters_only_without_chips(vm):
    (vm.root / "bin/g++").unlink()
    assert examine(vm)["C++ compiler"].level == "ok"
    shutil.rmtree(vm.root / "sys")
    assert trouble(vm).startswith("warn C++ compiler: no C++ compiler was found")
    assert "CXX names my-c++," in trouble(with_variables(vm, CXX="my-c++ -O1"))
    assert "not closed" in trouble(with_variables(vm, CXX="'g++"))
    assert "libtpu" not in examine(vm)


@pytest.mark.parametrize("token", [TOKEN, f"{TOKEN}\r\n", f'"{TOKEN}"'])
@pytest.mark.parametrize("in_file", [False, True])
def test_no_secret_is_printed(vm, monkeypatch, token, in_file):
    hold(vm.root, 42, "/dev/vfio/0")
    if in_file:
        write(vm.root / TOKEN_FILE, token)
    else:
        vm = with_variables(vm, HF_TOKEN=token)
    monkeypatch.setattr(System, "current", lambda: vm)
    result = CliRunner().invoke(doctor)
    assert result.exit_code == 0  # Warnings only.
    assert ("stray" if '"' in token else "found in") in result.output
    assert TOKEN not in result.output


def test_a_failure_prints_its_remedy_and_is_an_error(vm, monkeypatch):
    (vm.root / "dev/vfio/1").chmod(0)
    monkeypatch.setattr(System, "current", lambda: vm)
    result = CliRunner().invoke(doctor)
    assert "sudo chown $USER /dev/vfio/1\n" in result.output
    assert isinstance(result.exception, SetupError)
    assert str(result.exception) == "these checks failed: Device access"


def test_on_this_machine_it_loads_no_jax_and_opens_no_socket():
    script = """
import sys
events = []
sys.addaudithook(lambda event, _: events.append(event))
from slipstream_server.cli.doctor_checks import System, examine
assert examine(System.current())["Python"].level == "ok"
print([name for name in [*sys.modules, *events] if name.startswith(("jax", "libtpu", "socket."))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
