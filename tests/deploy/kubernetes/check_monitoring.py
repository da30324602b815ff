"""The dashboard, the alerts and the autoscaler ask only for what Prometheus scraped from a server.

`make test-kubernetes` runs this.
"""

import json
import math
import re

import pytest

from tests.deploy.kubernetes.dockerfile import ROOT
from tests.deploy.kubernetes.manifests import SECRET, render
from tests.deploy.kubernetes.prometheus import (
    TARGET_LABELS,
    alerts,
    grouped_by,
    scraping,
    selectors_in,
)
from tests.support import faulty, live

DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
VARIABLES = {x["name"]: x for x in DASHBOARD["templating"]["list"]}
KEY = SECRET["api-key"]


def as_grafana_sends(query):
    chosen = {"namespace": TARGET_LABELS["namespace"], "pod": VARIABLES["pod"]["allValue"]}
    return re.sub(r"\$(\w+)", lambda x: (chosen | {"__rate_interval": "5m"})[x[1]], query)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has watched two replicas, behind two front ends, answer, fail and refuse."""
    flags = ["--slots", 1, "--max-queued-requests", 1, "--api-server-count", 2, "--api-key", KEY]
    with (
        live.mock_server(2, 0.01, *flags, module=faulty.__name__) as server,
        scraping(server, tmp_path_factory.mktemp("prometheus")) as prometheus,
    ):

        def statuses(*prompts):
            headers = {"Authorization": f"Bearer {KEY}"}
            sent = [server.send(headers=headers, prompt=x, max_tokens=200) for x in prompts]
            return {connection.getresponse().status for connection in sent}

        prometheus.await_scrapes(2)
        assert statuses(*[[1] * 300] * 12) == {200, 429}
        assert statuses([faulty.NOT_FINITE]) == {500}
        prometheus.await_scrapes(3)
        yield prometheus


def assert_was_scraped(prometheus, query, shown):
    """`shown` is the text in which the result's labels appear."""
    assert selectors_in(query)
    wanted = grouped_by(query) | set(re.findall(r"{{ ?(?:\$labels\.)?(\w+) ?}}", shown))
    for selector in selectors_in(query):
        series = prometheus.query(selector)
        assert series, f"nothing matches {selector}"
        assert all(wanted <= labels.keys() for labels, _ in series), selector


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_a_panel_draws_numbers(prometheus, panel):
    for target in panel["targets"]:
        query, legend = as_grafana_sends(target["expr"]), target["legendFormat"]
        assert_was_scraped(prometheus, query, legend)
        series = prometheus.query(query)
        assert series, query
        for labels, value in series:
            assert math.isfinite(value), query
            assert set(re.findall(r"{{(\w+)}}", legend)) == labels.keys()


@pytest.mark.parametrize("name", TARGET_LABELS)
def test_a_variable_offers_the_target(prometheus, name):
    query = as_grafana_sends(VARIABLES[name]["query"])
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": selector}) == [TARGET_LABELS[name]]


def test_the_alerts_load_and_use_what_was_scraped(prometheus):
    (group,) = prometheus.get("rules")["groups"]
    assert {rule["name"] for rule in group["rules"]} == alerts().keys()
    for rule in alerts().values():
        assert_was_scraped(prometheus, rule["expr"], rule["annotations"]["summary"])


def test_the_faults_that_happened_meet_their_alerts_conditions(prometheus):
    met = {name for name, rule in alerts().items() if prometheus.query(rule["expr"])}
    assert met - {"SlipstreamSlowFirstToken"} == {"SlipstreamErrors", "SlipstreamRefusals"}


def test_the_autoscaler_reads_one_gauge_for_each_pod(prometheus):
    for metric in render("base")["HorizontalPodAutoscaler"]["spec"]["metrics"]:
        domain, name, kind = metric["pods"]["metric"]["name"].split("|")
        assert (domain, kind) == ("prometheus.googleapis.com", "gauge")
        assert [x["type"] for x in prometheus.get("metadata", metric=name)[name]] == [kind]
        # The adapter adds up a pod's series, which would be wrong for a share.
        ((_, peak),) = prometheus.query(f"max_over_time({name}[1h])")
        assert peak > 0
