"""The manifests fit Kubernetes' schemas and one another. `make test-kubernetes` runs this."""

import math
import re
import textwrap

import pytest
from kubernetes_validate.utils import ValidationError, latest_version, validate

from slipstream_engine.planning.hardware import find_hardware
from tests.deploy.kubernetes import dockerfile, manifests
from tests.deploy.kubernetes.manifests import FOLDER, OVERLAYS, SLICES, TPUS, pods, render, workload

VERSIONS = ["1.30", latest_version()]  # 1.30 brought the sleep before SIGTERM.
CUSTOM = {"LeaderWorkerSet", "PodMonitoring", "Rules"}
CHIPS = "google.com/tpu"


def test_every_overlay_is_checked():
    folders = {path.parent.name for path in FOLDER.glob("*/kustomization.yaml")}
    assert folders - {"mine"} == {"base", *OVERLAYS}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_schemas_accept_it(overlay, version):
    resources = [x for kind, x in render(overlay).items() if kind not in CUSTOM]
    for pod in pods(overlay)[:2]:
        resources.append({"apiVersion": "v1", "kind": "Pod", **pod.template})
        resources += [{"apiVersion": "v1", "kind": "PersistentVolumeClaim"} | x for x in pod.claims]
    for resource in resources:
        assert version.startswith(validate(resource, version, strict=True))


def test_the_schemas_refuse_a_misspelt_field():
    spec = {"containers": [pods("cpu")[0].container | {"readynessProbe": {}}]}
    with pytest.raises(ValidationError, match="readynessProbe"):
        validate({"apiVersion": "v1", "kind": "Pod", "spec": spec}, VERSIONS[0], strict=True)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_only_the_first_host_is_called_probed_and_scraped(overlay):
    resources, (leader, *followers) = render(overlay), pods(overlay)
    service, scrape = resources["Service"]["spec"], resources["PodMonitoring"]["spec"]
    for selector in (service["selector"], scrape["selector"]["matchLabels"]):
        assert leader.matches(selector)
        assert not any(pod.matches(selector) for pod in followers)
    assert {port["targetPort"]: port["port"] for port in service["ports"]} == leader.ports
    for pod in followers:
        assert not [key for key in pod.container if key == "ports" or key.endswith("Probe")]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_each_reference_finds_its_object(overlay):
    resources, owner = render(overlay), workload(overlay)
    target = {key: owner[key] for key in ("apiVersion", "kind")}
    scaled = resources["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert scaled == target | {"name": owner["metadata"]["name"]}
    assert "replicas" not in owner["spec"]  # Or each `apply` would undo the autoscaler's work.
    for pod in pods(overlay):
        assert pod.matches(resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"])
        assert pod.spec["serviceAccountName"] == resources["ServiceAccount"]["metadata"]["name"]
        volumes = [x["name"] for x in pod.spec["volumes"] + [x["metadata"] for x in pod.claims]]
        assert sorted(volumes) == sorted(x["name"] for x in pod.container["volumeMounts"])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_pods_are_restricted_and_run_as_the_images_user(overlay):
    for pod in pods(overlay):
        user, container = pod.spec["securityContext"], pod.container["securityContext"]
        assert f"{user['runAsUser']}:{user['runAsGroup']}" == dockerfile.read().user
        assert (user["runAsNonRoot"], user["seccompProfile"]["type"]) == (True, "RuntimeDefault")
        assert container == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


@pytest.mark.parametrize("overlay", ["v5e-1", "v5e-32"])
def test_as_root_changes_the_user_of_every_host(overlay, tmp_path):
    changed = manifests.with_component(overlay, "components/as-root", tmp_path)
    root = {"runAsUser": 0, "runAsNonRoot": False}
    for old, new in zip(pods(overlay), pods(changed), strict=True):
        assert new.spec["securityContext"] == old.spec["securityContext"] | root
        assert new.container["securityContext"] == old.container["securityContext"]
        assert new.env["XDG_CACHE_HOME"] != old.env["XDG_CACHE_HOME"]


@pytest.mark.parametrize("overlay", TPUS)
def test_the_pods_take_the_whole_of_the_hardware_that_is_planned_for(overlay):
    chips, hosts = find_hardware(overlay).chips, pods(overlay)
    for pod in hosts:
        node, resources = pod.spec["nodeSelector"], pod.container["resources"]
        assert node["cloud.google.com/gke-tpu-accelerator"] == "tpu-v5-lite-podslice"
        assert math.prod(map(int, node["cloud.google.com/gke-tpu-topology"].split("x"))) == chips
        assert resources["requests"][CHIPS] == resources["limits"][CHIPS] == chips / len(hosts)
        assert pod.container["image"] == "slipstream:tpu"


@pytest.mark.parametrize("overlay", SLICES)
def test_a_slices_hosts_can_find_one_another(overlay):
    # The controller makes no headless Service if another has its name.
    assert workload(overlay)["metadata"]["name"] != render(overlay)["Service"]["metadata"]["name"]
    assert workload(overlay)["spec"]["startupPolicy"] == "LeaderCreated"


@pytest.mark.parametrize("overlay", SLICES)
def test_strangers_reach_only_a_slices_public_ports(overlay):
    policy, hosts = render(overlay)["NetworkPolicy"]["spec"], pods(overlay)
    assert all(pod.matches(policy["podSelector"]["matchLabels"]) for pod in hosts)
    own, public = policy["ingress"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    assert public == {"ports": [{"port": port} for port in hosts[0].ports.values()]}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_manuals_own_overlay_works_over_each(overlay, tmp_path):
    manual = (dockerfile.ROOT / "docs/deploy.md").read_text()
    text = textwrap.dedent(re.search(r"<<EOF\n(.*?) *EOF\n", manual, re.S)[1])
    (tmp_path / "v5e-8").symlink_to(FOLDER / overlay)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/kustomization.yaml").write_text(text.replace("$IMAGE", "example.test/mine"))
    secret = re.search(r"create secret generic (\S+)", manual)[1]
    for pod in pods(tmp_path / "mine"):
        assert pod.container["image"] == f"example.test/mine:{'tpu' if overlay in TPUS else 'cpu'}"
        assert f"SLIPSTREAM_MODEL={pod.env['SLIPSTREAM_MODEL']}\n" in text
        for variable in pod.container["env"]:
            reference = variable["valueFrom"]["secretKeyRef"]
            assert reference["name"] == secret
            assert f"--from-file={reference['key']}=" in manual
