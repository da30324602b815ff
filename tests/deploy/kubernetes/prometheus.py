"""A real Prometheus on loopback, set up as GKE's would be by our manifests."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.deploy.kubernetes.manifests import render
from tests.support import live

TARGET_LABELS = {"namespace": "llm", "pod": "slipstream-0"}
_GROUPING = r"\b(?:by|on|without|ignoring) ?\(([^)]*)\)"


def alerts():
    (group,) = render("base")["Rules"]["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


def write_rules(folder):
    (folder / "rules.yaml").write_text(yaml.dump(render("base")["Rules"]["spec"]))
    return str(folder / "rules.yaml")


def selectors_in(query):
    """Each name that is neither a function's nor a word of the language, with its matchers."""
    query = re.sub(rf"\[.*?\]|{_GROUPING}", "", query)
    found = re.findall(r"\b([a-z_][\w:]*)\b(?!\s*\()(\{.*?\})?", query, re.I)
    return {name + matchers for name, matchers in found if name not in ("and", "or", "unless")}


def grouped_by(query):
    return set(re.findall(r"\w+", " ".join(re.findall(_GROUPING, query))))


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, route, **parameters):
        url = f"http://{self._address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def query(self, query):
        """Each series' labels and value."""
        found = self.get("query", query=query)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def await_scrapes(self, count):
        """So many more that succeed."""

        def scrapes():
            with contextlib.suppress(urllib.error.URLError):  # It may still be starting.
                return sum(value for _, value in self.query("sum_over_time(up[1h])"))
            return 0

        wanted = scrapes() + count
        live.wait_until(lambda: scrapes() >= wanted, 60)


@contextlib.contextmanager
def scraping(server, folder):
    monitoring = render("base")["PodMonitoring"]
    (endpoint,) = monitoring["spec"]["endpoints"]
    target = {"http": server.address, "grpc": server.grpc_address}[endpoint["port"]]
    job = {
        "job_name": monitoring["metadata"]["name"],
        "scrape_interval": "500ms",
        "metrics_path": endpoint["path"],
        "static_configs": [{"targets": [target], "labels": TARGET_LABELS}],
    }
    config = {"scrape_configs": [job], "rule_files": [write_rules(folder)]}
    (folder / "prometheus.yaml").write_text(yaml.dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
    process = subprocess.Popen(
        ["prometheus", *flags, f"--web.listen-address={address}"], cwd=folder
    )
    try:
        yield Prometheus(address)
    finally:
        process.kill()
        process.wait()
