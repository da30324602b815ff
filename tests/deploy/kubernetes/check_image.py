"""The Dockerfile's commands make a folder that serves as the CPU pod would.

`make test-kubernetes` runs this, as root. The `tpu` extra is added only if libtpu is installed
for these tests.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from slipstream_engine.kernels.cpu.build import runnable_variants
from tests.conftest import HAS_LIBTPU
from tests.deploy.kubernetes.dockerfile import ROOT
from tests.deploy.kubernetes.image import Image
from tests.deploy.kubernetes.manifests import SECRET, pods, with_component
from tests.support import live

CHANGES = {
    "SLIPSTREAM_MODEL": "/tmp/model",
    "SLIPSTREAM_MAX_NUM_BATCHED_TOKENS": 4,
    "SLIPSTREAM_HOST": "127.0.0.1",
    "SLIPSTREAM_PORT": 0,
    "SLIPSTREAM_GRPC_PORT": 0,
}


@pytest.fixture(scope="module")
def image():
    assert os.geteuid() == 0, "this uses chroot, so it needs root"
    with tempfile.TemporaryDirectory() as folder:  # It is too large for pytest to keep.
        yield Image(Path(folder), **{} if HAS_LIBTPU else {"EXTRA": ""})


def output_of(image, pod, volumes, *words):
    return subprocess.check_output(image.command_of(pod, volumes, words), text=True, timeout=120)


def test_every_package_is_the_pinned_one(image, tmp_path):
    listed = output_of(image, pods("cpu")[0], tmp_path, "pip", "list", "--format=freeze")
    installed = {re.sub(r"[_.](?=.*==)", "-", line.lower()) for line in listed.split()}
    unpinned = installed - set((ROOT / "constraints.txt").read_text().split())
    assert {line.split("==")[0] for line in unpinned} == {"pip", "setuptools", "slipstream"}
    assert ("libtpu==" in listed) == HAS_LIBTPU


def test_it_serves_without_root_on_the_cpp_kernels_and_drains(image, tiny_folder, tmp_path):
    (pod,) = pods("cpu")
    shutil.copytree(tiny_folder, tmp_path / "tmp/model")
    subprocess.run(["chmod", "-R", "a+rX", tmp_path / "tmp/model"], check=True)
    headers = {"Authorization": f"Bearer {SECRET['api-key']}"}
    for is_first in (True, False):
        with live.started(image.command_of(pod, tmp_path, **CHANGES)) as server:
            (first,) = psutil.Process(server.process.pid).children()
            users = {x.uids().effective for x in [first, *first.children(recursive=True)]}
            assert users == {pod.spec["securityContext"]["runAsUser"]}
            assert f"{runnable_variants()[0]} kernels" in server.log()
            assert ("CPU kernels, once" in server.log()) == is_first  # The volume keeps them.
            assert server.fetch(pod.container["startupProbe"]["httpGet"]["path"])[0] == 200

            body = {"prompt": "a", "max_tokens": 50, "ignore_eos": True, "stream": True}
            stream = server.send(headers=headers, **body).getresponse()
            first.terminate()
            assert '"finish_reason":"length"' in stream.read().decode()
            assert server.process.wait(30) == 0
            lines = [json.loads(line) for line in server.log().splitlines()]
            assert {line["severity"] for line in lines} == {"INFO"}, server.log()


def test_downloads_go_to_the_disk_that_is_kept(image, tmp_path):
    (pod,) = pods("cpu")
    code = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    folder = output_of(image, pod, tmp_path, "python", "-c", code)
    mounts = {mount["name"]: mount["mountPath"] for mount in pod.container["volumeMounts"]}
    assert Path(folder).is_relative_to(mounts[pod.claims[0]["metadata"]["name"]])


def test_as_root_can_use_a_disk_that_the_usual_user_began(image, tmp_path):
    code = "from slipstream_engine.platform.host import cache_folder\n"
    code += "print(cache_folder('kernels').stat().st_uid)"
    for overlay in ("v5e-1", with_component("v5e-1", "components/as-root", tmp_path)):
        (pod,) = pods(overlay)
        owner = output_of(image, pod, tmp_path, "python", "-c", code)
        assert int(owner) == pod.spec["securityContext"]["runAsUser"]
