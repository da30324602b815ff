"""Which chips and cores each replica gets, on made-up machines."""

import subprocess
import sys

import pytest

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions
from slipstream_engine.platform import host
from slipstream_server.launch import placement
from slipstream_server.launch.placement import assign_replicas

V5E, V6E, V4 = "0x0063", "0x006f", "0x005e"


@pytest.fixture
def tpu_host(tmp_path, monkeypatch):
    def make(chips, kind=V5E, nodes=()):
        """`nodes` are the chips' numbers in /dev/vfio. With them, half are on each NUMA node."""
        for slot, device in enumerate([kind] * chips + ["0x0042"]):  # And Google's network card.
            (tmp_path / f"0000:00:{slot:02}.0").mkdir()
            (tmp_path / f"0000:00:{slot:02}.0/vendor").write_text("0x1ae0\n")
            (tmp_path / f"0000:00:{slot:02}.0/device").write_text(f"{device}\n")
        for slot, node in enumerate(nodes):
            (tmp_path / f"0000:00:{slot:02}.0/iommu_group").symlink_to(f"../groups/{node}")
            near = "0-3,8-11" if slot < chips / 2 else "4-7,12,13-15"
            (tmp_path / f"0000:00:{slot:02}.0/local_cpulist").write_text(f"{near}\n")
        monkeypatch.setattr(host, "_PCI", tmp_path)
        monkeypatch.setattr(host, "HUGE_PAGES", str(tmp_path / "huge_pages"))
        monkeypatch.setattr(host.importlib.util, "find_spec", lambda name: name == "libtpu")
        return tmp_path

    return make


def assign(model, **options):
    return assign_replicas(find_model(str(model)), EngineOptions(load_format="dummy", **options))


def options_of(assignment):
    return assignment.open_executor.args[1]


def pinned(chips, bounds, port):
    return {
        "TPU_VISIBLE_CHIPS": chips,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_PORT": str(port),
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_RUNTIME_METRICS_PORTS": ",".join(str(8431 + int(x)) for x in chips.split(",")),
        "CLOUD_TPU_TASK_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1, [pinned(str(chip), "1,1,1", 8476 + chip) for chip in range(8)]),
        (2, [pinned(f"{chip},{chip + 1}", "1,2,1", 8476 + chip) for chip in (0, 2, 4, 6)]),
        (4, [pinned("0,1,2,3", "1,4,1", 8476), pinned("4,5,6,7", "1,4,1", 8480)]),
        (8, [{}]),
    ],
)
def test_each_workers_environment(tpu_host, size, expected):
    tpu_host(8)
    found = assign("gemma-2b", tensor_parallel_size=size, data_parallel_size=8 // size)
    assert [each.environment for each in found] == expected
    assert {options_of(each).tensor_parallel_size for each in found} == {size}


@pytest.mark.parametrize(
    ("chips", "kind", "model", "options", "replicas", "size", "reason"),
    [
        (8, V5E, "gemma-2b", {}, 8, 1, "projected to be the fastest with a context of 8,192)"),
        (4, V5E, "gemma-2b", {}, 4, 1, "projected"),
        (8, V5E, "llama-3-8b", {}, 4, 2, "projected"),
        (8, V6E, "llama-3-8b", {}, 8, 1, "projected"),
        (8, V5E, "llama-3.1-8b", {}, 1, 8, "131,072, but for replicas of four chips"),
        (8, V5E, "llama-3-8b", {"data_parallel_size": 2}, 2, 4, "does not fit one chip"),
        (8, V5E, "gemma-2b", {"data_parallel_size": 3}, 3, 1, "5 of the 8 chips will be idle"),
    ],
)
def test_the_plan_chooses_and_says_why(
    tpu_host, caplog, chips, kind, model, options, replicas, size, reason
):
    caplog.set_level("INFO", placement.log.name)
    tpu_host(chips, kind)
    found = assign(model, **options)
    assert [options_of(each).tensor_parallel_size for each in found] == [size] * replicas
    assert reason in caplog.text


def test_a_model_that_needs_four_chips_of_eight_gets_one_replica_and_no_pinning(tpu_host):
    tpu_host(8)
    (only,) = assign("qwen2.5-7b", dtype="float32")  # Its 28 heads do not divide by eight.
    assert only.environment == {} and options_of(only).tensor_parallel_size == 4
    assert len(assign("qwen2.5-7b", dtype="float32", tensor_parallel_size=4)) == 2


@pytest.mark.parametrize(("model", "size"), [("llama-3-8b", 8), ("qwen2.5-7b", 4)])
def test_only_a_layout_of_our_choosing_has_a_fallback_and_that_is_not_pinned(tpu_host, model, size):
    tpu_host(8)
    fallback = assign(model)[-1].fallback
    assert fallback.environment == {} and options_of(fallback).tensor_parallel_size == size
    for forced in ({"tensor_parallel_size": 2}, {"data_parallel_size": 4}):
        assert all(not x.fallback and "leave out" in x.remedy for x in assign(model, **forced))


def test_a_replica_gets_neighbours_on_the_bus_and_the_cpus_beside_them(tpu_host, monkeypatch):
    tpu_host(8, nodes=[3, 2, 4, 7, 1, 5, 6, 0])
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(1, 16)))
    found = assign("llama-3-8b")
    assert [x.environment["TPU_VISIBLE_CHIPS"] for x in found] == ["3,2", "4,7", "1,5", "6,0"]
    first, second = {1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}
    assert [x.cpus for x in found] == [first, first, second, second]
    assert found[0].fallback.cpus is None
    # One CPU would be too few for two replicas.
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: {0, *second})
    assert [x.cpus for x in assign("llama-3-8b")] == [None, None, second, second]


def test_the_users_bounds_and_metrics_ports_are_kept_where_they_fit(tpu_host, monkeypatch, caplog):
    def variable(name, size):
        return [x.environment[name] for x in assign("gemma-2b", tensor_parallel_size=size)]

    tpu_host(8)
    monkeypatch.setenv(bounds := "TPU_CHIPS_PER_PROCESS_BOUNDS", "2,2,1")
    assert variable(bounds, 4) == ["2,2,1"] * 2 and bounds not in caplog.text
    assert variable(bounds, 2) == ["1,2,1"] * 4 and caplog.text.count(bounds) == 1
    monkeypatch.setenv(ports := "TPU_RUNTIME_METRICS_PORTS", "10,20,30,40,50,60,70,80")
    assert variable(ports, 4) == ["10,20,30,40", "50,60,70,80"]
    monkeypatch.setenv(ports, "9000")
    assert variable(ports, 2) == ["9000,9001", "9002,9003", "9004,9005", "9006,9007"]


def test_a_host_without_huge_pages_gets_one_line_with_the_remedy(tpu_host, caplog):
    setting = tpu_host(4) / "huge_pages"
    for text in ("[always] madvise never\n", "always [madvise] never\n"):
        assert "huge pages" not in caplog.text
        setting.write_text(text)
        assign("gemma-2b", tensor_parallel_size=1)
    assert caplog.text.count("huge pages") == 1 and "echo always" in caplog.text


def test_chips_that_the_user_names_are_the_only_ones_used(tpu_host, monkeypatch):
    tpu_host(8)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "6, 7")
    found = [each.environment for each in assign("gemma-2b")]
    assert found == [pinned("6", "1,1,1", 8482), pinned("7", "1,1,1", 8483)]
    assert assign("gemma-2b")[0].fallback.environment == pinned("6,7", "1,2,1", 8482)
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", "7,8")
    with pytest.raises(SetupError, match="different chips, 0 to 7"):
        assign("gemma-2b")


def test_a_layout_that_the_host_cannot_hold_is_refused(tpu_host):
    tpu_host(4)
    with pytest.raises(SetupError, match="size 4 with --tensor-parallel-size 2 needs 8 devices"):
        assign("gemma-2b", data_parallel_size=4, tensor_parallel_size=2)
    with pytest.raises(SetupError, match=r"would fit with .*--data-parallel-size 1"):
        assign("llama-2-13b", data_parallel_size=4)


def test_an_unknown_generation_gets_one_replica_that_plans_for_itself(tpu_host):
    tpu_host(4, V4)
    (only,) = assign("gemma-2b")
    assert only.environment == {} and options_of(only).tensor_parallel_size is None
    with pytest.raises(SetupError, match="this is a v4"):
        assign("gemma-2b", data_parallel_size=4)


def test_the_weights_are_fetched_once_and_each_replica_is_given_the_folder(
    tpu_host, tiny_folder, monkeypatch
):
    tpu_host(8)
    fetched = []
    monkeypatch.setattr(placement, "fetch_weights", fetched.append)
    found = assign_replicas(model := find_model(str(tiny_folder)), EngineOptions())
    assert fetched == [model]
    assert [each.open_executor.args[0] for each in found] == [model] * 8


def test_cpu_replicas_get_whole_cores_and_a_share_of_memory(tiny_folder, tmp_path, monkeypatch):
    for cpu in range(10):  # Five cores of two threads.
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % 5},{cpu % 5 + 5}"
        )
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(10)))
    monkeypatch.setattr(host, "usable_cores", lambda: 5)
    monkeypatch.setattr(host, "available_memory", lambda: 8 * 2**30)
    found = assign(tiny_folder, device="cpu", data_parallel_size=2)
    assert [each.cpus for each in found] == [{0, 1, 5, 6}, {2, 3, 7, 8}]
    assert options_of(found[0]).cpu_threads == 2
    assert {each.cpus for each in assign(tiny_folder, device="cpu", data_parallel_size=6)} == {None}
    with pytest.raises(SetupError, match=r"for each of 2 replicas: .* --quantization int8"):
        assign("gemma-2b", device="cpu", data_parallel_size=2)


def test_gpu_replicas_get_their_own_gpus(tiny_folder, monkeypatch):
    monkeypatch.setattr(host, "choose_platform", lambda device: "gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-a,GPU-b")
    found = assign(tiny_folder, data_parallel_size=2, tensor_parallel_size=2)
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in found] == ["4,5", "GPU-a,GPU-b"]
    with pytest.raises(SetupError, match="needs 5 GPUs"):
        assign(tiny_folder, data_parallel_size=5)


SUPERVISOR = """
import pathlib, sys
from slipstream_engine.platform import host
from slipstream_engine.options import EngineOptions
from slipstream_server.launch.placement import assign_replicas
from slipstream_engine.checkpoints.locate import find_model
def assign(model, options): return assign_replicas(find_model(model), options)
host._PCI, host.choose_platform = pathlib.Path(sys.argv[1]), lambda device: device
print(len(assign("gemma-2b", EngineOptions(device="tpu", load_format="dummy"))))
print(len(assign(sys.argv[2], EngineOptions(device="cpu", data_parallel_size=2))))
import jax
from jax._src.xla_bridge import backends_are_initialized
print(backends_are_initialized(), "libtpu" in open("/proc/self/maps").read())
jax.config.update("jax_platforms", "cpu")
jax.devices()
print(backends_are_initialized())
"""


@pytest.mark.slow
def test_the_supervisor_initialises_no_back_end(tpu_host, tiny_folder, monkeypatch):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")  # In case it does.
    command = [sys.executable, "-c", SUPERVISOR, tpu_host(8), tiny_folder]
    assert subprocess.check_output(command, text=True).split() == [
        "8",
        "2",
        "False",
        "False",
        "True",
    ]
