"""Renders the overlays with kustomize, and works out what their pods would be given."""

import functools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

import yaml

from slipstream_server.cli.serve import serve
from tests.deploy.kubernetes import dockerfile

FOLDER = dockerfile.ROOT / "deploy/kubernetes"
SLICES = ["v5e-16", "v5e-32"]
TPUS = ["v5e-1", "v5e-4", "v5e-8", *SLICES]
OVERLAYS = ["cpu", *TPUS]
SECRET = {"api-key": "made-up-key"}
LEADER_ADDRESS = "slipstream-slice-0.slipstream-slice.default"


@functools.cache
def render(overlay):
    """Its resources by kind, of which there is one each."""
    build = ["kustomize", "build"] if shutil.which("kustomize") else ["kubectl", "kustomize"]
    run = subprocess.run([*build, FOLDER / overlay], capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")
    resources = list(yaml.safe_load_all(run.stdout))
    by_kind = {resource["kind"]: resource for resource in resources}
    assert len(by_kind) == len(resources)
    return by_kind


def with_component(overlay, component, folder):
    """Writes an overlay as a user would. Kustomize takes only relative paths."""
    resources, components = (os.path.relpath(FOLDER / x, folder) for x in (overlay, component))
    kustomization = {"resources": [resources], "components": [components]}
    (folder / "kustomization.yaml").write_text(yaml.dump(kustomization))
    return folder


def workload(overlay):
    (found,) = [x for k, x in render(overlay).items() if k in ("StatefulSet", "LeaderWorkerSet")]
    return found


@dataclass
class Pod:
    overlay: str
    template: dict
    claims: list
    labels: dict
    injected: dict  # The variables that a controller adds.

    @property
    def spec(self):
        return self.template["spec"]

    @property
    def container(self):
        (container,) = self.spec["containers"]
        return container

    @property
    def ports(self):
        return {port["name"]: port["containerPort"] for port in self.container.get("ports", [])}

    @property
    def env(self):
        settings = render(self.overlay)["ConfigMap"]
        assert self.container["envFrom"] == [
            {"configMapRef": {"name": settings["metadata"]["name"]}}
        ]
        env = dockerfile.read().env | settings["data"] | self.injected
        for variable in self.container["env"]:
            reference = variable["valueFrom"]["secretKeyRef"]
            if not reference.get("optional"):
                env[variable["name"]] = SECRET[reference["key"]]
        return env

    @property
    def args(self):
        env = self.env
        return [re.sub(r"\$\((\w+)\)", lambda x: env[x[1]], arg) for arg in self.container["args"]]

    def flags(self, monkeypatch):
        """As the server's own parser reads the arguments and the variables."""
        for name, value in self.env.items():
            if name.startswith("SLIPSTREAM_"):
                assert name in {parameter.envvar for parameter in serve.params}
                monkeypatch.setenv(name, value)
        verb, *args = self.args
        assert verb == serve.name
        return serve.make_context(verb, args).params

    def matches(self, labels):
        return labels.items() <= self.labels.items()


def pods(overlay):
    """Those of one server, by rank."""
    owner = workload(overlay)
    if owner["kind"] == "StatefulSet":
        template, claims = owner["spec"]["template"], owner["spec"]["volumeClaimTemplates"]
        return [Pod(overlay, template, claims, template["metadata"]["labels"], {})]
    group, found = owner["spec"]["leaderWorkerTemplate"], []
    for rank in range(group["size"]):
        template = group["workerTemplate" if rank else "leaderTemplate"]
        labels = template["metadata"]["labels"]
        labels = labels | {"leaderworkerset.sigs.k8s.io/name": owner["metadata"]["name"]}
        injected = {
            "LWS_GROUP_SIZE": str(group["size"]),
            "LWS_WORKER_INDEX": str(rank),
            "LWS_LEADER_ADDRESS": LEADER_ADDRESS,
        }
        found.append(Pod(overlay, template, group["volumeClaimTemplates"], labels, injected))
    return found
