import pytest

from slipstream_bench.start_up import measure
from slipstream_engine.errors import SetupError


@pytest.mark.slow
def test_a_start_reports_the_servers_own_weights_and_its_processes_memory(tiny_folder):
    start = measure(str(tiny_folder), "int8")
    stored = (tiny_folder / "model.safetensors").stat().st_size
    assert stored / 8 < start.weight_bytes < stored < start.peak_bytes


def test_a_server_that_fails_to_start_gives_its_cause(tmp_path):
    with pytest.raises(SetupError, match=r"has no config\.json"):
        measure(str(tmp_path), "int8")
