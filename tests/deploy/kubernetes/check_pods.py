"""The pods' flags, ports and probes are the server's. `make test-kubernetes` runs this."""

import pytest

from tests.deploy.kubernetes import dockerfile
from tests.deploy.kubernetes.manifests import LEADER_ADDRESS, OVERLAYS, SECRET, SLICES, TPUS, pods
from tests.support import faulty, live

EXIT_SECONDS = 10  # What the server allows its processes after the drain.
PROBES = ["startupProbe", "readinessProbe", "livenessProbe"]


def seconds_to_fail(probe):
    return probe["periodSeconds"] * (probe["failureThreshold"] - 1)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_server_listens_where_the_pod_says(overlay, monkeypatch):
    pod = pods(overlay)[0]
    flags = pod.flags(monkeypatch)
    assert pod.ports == {"http": flags["port"], "grpc": flags["grpc_port"]}
    assert list(pod.ports.values()) == dockerfile.read().ports
    assert (flags["host"], flags["api_key"]) == ("0.0.0.0", SECRET["api-key"])
    assert flags["device"] == ("tpu" if overlay in TPUS else "cpu")
    assert [pod.container[name]["httpGet"]["port"] for name in PROBES] == ["http"] * 3


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_kubernetes_waits_longer_than_the_server(overlay, monkeypatch):
    leader = pods(overlay)[0]
    flags = leader.flags(monkeypatch)
    assert seconds_to_fail(leader.container["livenessProbe"]) > 2 * flags["heartbeat_timeout"]
    for pod in pods(overlay):
        sleep = pod.container["lifecycle"]["preStop"]["sleep"]["seconds"]
        needed = sleep + flags["shutdown_timeout"] + EXIT_SECONDS
        assert pod.spec["terminationGracePeriodSeconds"] > needed


@pytest.mark.parametrize("overlay", SLICES)
def test_a_slices_hosts_differ_only_in_rank(overlay, monkeypatch):
    hosts = pods(overlay)
    leader = hosts[0].flags(monkeypatch)
    assert (leader["nnodes"], leader["master_addr"]) == (len(hosts), LEADER_ADDRESS)
    for rank, pod in enumerate(hosts):
        assert pod.flags(monkeypatch) == leader | {"node_rank": rank}
    references = [x["valueFrom"]["secretKeyRef"] for x in hosts[1].container["env"]]
    assert {"name": "slipstream", "key": "slice-secret", "optional": True} in references
    # These two are for a private network, so the policy must not open them.
    assert not {leader["master_port"], leader["master_port"] + 1} & {*hosts[0].ports.values()}


def test_the_probes_need_no_key_and_tell_a_lost_replica_from_a_lost_server(tmp_path, monkeypatch):
    (pod,), broken = pods("v5e-8"), tmp_path / "broken"
    monkeypatch.setenv(faulty.BROKEN_FILE, str(broken))
    key = pod.env["SLIPSTREAM_API_KEY"]
    with live.mock_server(1, 0.001, "--api-key", key, module=faulty.__name__) as server:

        def statuses():
            return [server.fetch(pod.container[name]["httpGet"]["path"])[0] for name in PROBES]

        assert server.fetch("/v1/models")[0] == 401
        assert statuses() == [200, 200, 200]
        broken.touch()
        (replica,) = live.children(server, "replica")
        replica.kill()
        live.wait_until(lambda: statuses() == [503, 503, 200])
        broken.unlink()
        live.wait_until(lambda: statuses() == [200, 200, 200])
