"""What leaves a checkout for a VM or an image, when secrets lie in it."""

import shutil
import subprocess
import tarfile

import pytest

from tests.deploy.cloud import DEPLOY, Cloud
from tests.deploy.kubernetes.dockerfile import copy_context

PACKAGES = ["benchmarks/slipstream_bench", "engine", "protos", "server"]
SECRET = b"hf_" + b"leftInTheCheckout"
FOLDERS = [".", "deploy", "tests", "server", "server/slipstream_server", "engine/slipstream_engine"]
NAMES = [".env", "prod.env", "token", "hf-token.txt", "key.json", "key.pem", ".venv/settings.py"]


def git(folder, *words):
    return subprocess.check_output(["git", "-C", folder, *words], text=True).splitlines()


def files_of(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source with no .git, which has secrets in many places."""
    folder = tmp_path / "checkout"
    for name in [*PACKAGES, "deploy", "tests"]:
        unneeded = shutil.ignore_patterns("__pycache__", "samples", "families")
        shutil.copytree(DEPLOY.parent / name, folder / name, ignore=unneeded)
    for name in ("LICENSE", "Makefile", "README.md", "constraints.txt", "pyproject.toml"):
        shutil.copy(DEPLOY.parent / name, folder)
    paths = [folder / place / name for place in FOLDERS for name in NAMES]
    for path in [*paths, folder / "deploy/kubernetes/mine/secret.yaml", folder / "deploy/env.sh"]:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(SECRET)
    return folder


@pytest.mark.parametrize("is_clone", [True, False])
def test_up_sends_the_source_with_its_changes_and_nothing_else(checkout, tmp_path, is_clone):
    package = checkout / "server/slipstream_server"
    if is_clone:
        git(checkout, "init", "--quiet")
        git(checkout, "add", "server/slipstream_server/cli/main.py")
        (checkout / ".gitignore").write_text("token\nlocal_settings.py\n")
        (package / "local_settings.py").write_bytes(SECRET)
    (package / "cli/main.py").write_text("changed")
    (package / "new.py").write_text("new")
    (package / "link.py").symlink_to("token")
    (cloud := Cloud(tmp_path, checkout / "deploy")).succeeds("up")
    with tarfile.open(cloud.folder / "home/slipstream.tar.gz") as archive:
        sent = {x.name: archive.extractfile(x).read() for x in archive if not x.isdir()}
    assert [name for name, content in sent.items() if SECRET in content] == []
    assert [sent[f"server/slipstream_server/{x}.py"] for x in ("cli/main", "new")] == [
        b"changed",
        b"new",
    ]


def test_a_clone_that_git_cannot_read_is_not_sent(checkout, tmp_path):
    (checkout / ".git").write_text("gitdir: nowhere")
    assert "git cannot say" in (cloud := Cloud(tmp_path, checkout / "deploy")).fails("up")
    assert cloud.calls == []


def test_the_image_gets_no_secret(checkout, tmp_path):
    copy_context(context := tmp_path / "context", checkout)
    assert [name for name in files_of(context) if SECRET in (context / name).read_bytes()] == []


@pytest.mark.skipif(not (DEPLOY.parent / ".git").exists(), reason="only git knows what is ours")
def test_every_committed_file_of_the_packages_reaches_the_vm_and_the_image(tmp_path):
    ours = {x for x in git(DEPLOY.parent, "ls-files", *PACKAGES) if (DEPLOY.parent / x).exists()}
    for_vm = subprocess.check_output([DEPLOY / "sources.sh"], text=True).splitlines()
    copy_context(tmp_path / "context")
    assert ours and ours - set(for_vm) == ours - files_of(tmp_path / "context") == set()
