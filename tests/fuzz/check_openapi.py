"""schemathesis over our OpenAPI document, against the real engine. `make fuzz` runs it."""

import subprocess
import sys
from pathlib import Path

from tests.support import live

SCHEMATHESIS = "schemathesis>=4,<5"


def test_no_request_gets_a_5xx_or_hangs(tiny_folder, tmp_path):
    flags = ["--max-num-batched-tokens", 64, "--served-model-name", "m"]
    with live.as_process(tiny_folder, *flags) as server:
        tool = [Path(sys.executable).with_name("uv"), "tool", "run", SCHEMATHESIS]
        options = ["--checks=not_a_server_error", "--max-examples=500", "--request-timeout=30"]
        run = subprocess.run([*tool, "run", f"{server.url}/openapi.json", *options], cwd=tmp_path)
        assert run.returncode == 0
        print(f"{server.metric('requests_total'):.0f} completions reached the engine")
        assert server.metric("requests_total") > 100 and not server.metric("replica_restarts_total")
        assert "met a fault" not in server.log()
