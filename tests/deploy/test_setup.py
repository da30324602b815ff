"""What deploy/setup.sh asks of uv. check_vm.py runs it with the real one."""

import shutil
import subprocess
import sys

import pytest

from slipstream_engine.platform import host
from tests.deploy.cloud import DEPLOY, write_script

UV = """echo "$*" >>"$HOME/calls"
case $* in
  "python find --system >=3.11") [[ $INSTALLED ]] && echo /installed/python ;;
  "python install"*) [[ $ONLINE ]] ;;
  "python find"*) echo /downloaded/python ;;
esac"""


@pytest.fixture
def setup(tmp_path):
    """Gives the result, and uv's calls. python3 is too old, and has neither pip nor ensurepip."""
    write_script(tmp_path / "bin/uv", UV)
    write_script(tmp_path / "bin/python3", "[[ $1 == --version ]] && echo Python 3.10.12")
    for tool in ["bash", "dirname", "grep", "mktemp", "rm"]:
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    (tmp_path / "calls").touch()

    def run(*arguments, **variables):
        env = {"PATH": tmp_path / "bin", "HOME": tmp_path, "PCI_DEVICES": tmp_path / "pci"}
        command = [DEPLOY / "setup.sh", *arguments]
        result = subprocess.run(
            command, env=env | variables, cwd=tmp_path, capture_output=True, text=True
        )
        return result, (tmp_path / "calls").read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("vendor", "device"),
    [
        *(("0x1ae0", device) for device in sorted(host._TPU_PCI_DEVICES)),
        ("0x1ae0", "0x0042"),  # The network card of any Google VM.
        ("0x8086", "0x0063"),
    ],
)
def test_the_tpu_extra_goes_where_the_server_finds_chips(setup, tmp_path, vendor, device):
    (tmp_path / "pci/0").mkdir(parents=True)
    (tmp_path / "pci/0/vendor").write_text(f"{vendor}\n")
    (tmp_path / "pci/0/device").write_text(f"{device}\n")
    write_script(tmp_path / "env/bin/uv", UV)
    write_script(tmp_path / "env/bin/python", "")
    setup("env")
    _, calls = setup("env", "dev")
    extras = ["[tpu]", "[dev,tpu]"] if host.tpu_chip_count(tmp_path / "pci") else ["", "[dev]"]
    pinned = f"--constraint {DEPLOY.parent}/constraints.txt --editable {DEPLOY.parent}"
    command = "pip install --quiet --compile-bytecode --python env/bin/python"
    assert calls == [f"{command} {pinned}{e}" for e in extras]


@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"PYTHON": sys.executable, "INSTALLED": "1"}, sys.executable),
        ({"INSTALLED": "1", "ONLINE": "1"}, "/installed/python"),
        ({"ONLINE": "1"}, "/downloaded/python"),
    ],
)
def test_a_python_is_downloaded_only_as_the_last_resort(setup, variables, chosen):
    result, calls = setup("--bare", "env", **variables)
    assert result.returncode == 0, result.stderr
    assert calls[-2].endswith(f"--python {chosen} env")


def test_each_dead_end_has_its_remedy(setup, tmp_path):
    def error(**variables):
        result, calls = setup("env", **variables)
        assert result.returncode == 1
        assert not [call for call in calls if call.startswith("venv")]
        return result.stderr

    assert "there is no python9" in error(PYTHON="python9")
    assert "could not download one. Install one and name it" in error()
    (tmp_path / "bin/uv").unlink()
    assert "sudo apt install python3-pip" in error()
