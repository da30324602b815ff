import gzip

import pytest

from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits


def test_without_the_flag_the_routes_name_it(tiny_folder):
    with live.in_thread(tiny_folder, FakeExecutor(limits())) as server:
        status, reply = server.post("/start_profile")
    assert status == 404 and "--profile-dir" in reply["error"]["message"]


@pytest.mark.slow
def test_a_running_server_writes_a_profile_of_its_kernels(tiny_folder, tmp_path):
    flags = ["--max-num-batched-tokens", "1", "--profile-dir", tmp_path / "new"]
    with live.as_process(tiny_folder, *flags) as server:
        status, reply = server.post("/stop_profile")
        assert status == 400 and "No profile started" in reply["error"]["message"]
        assert server.post("/start_profile")[0] == 200
        assert server.post("/start_profile")[0] == 400
        assert server.post("/v1/completions", prompt=[1, 2], max_tokens=3)[0] == 200
        assert server.post("/stop_profile") == (200, {"status": "written"})
        assert server.post("/v1/completions", prompt=[1, 2], max_tokens=3)[0] == 200
        (trace,) = tmp_path.glob("new/replica-0/**/*.trace.json.gz")
        assert b"ffi_call" in gzip.decompress(trace.read_bytes())

        trace.unlink()  # One that is running at shutdown is written too.
        assert server.post("/start_profile")[0] == 200
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert list(tmp_path.glob("new/replica-0/**/*.trace.json.gz"))
