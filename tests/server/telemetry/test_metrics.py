"""Names are written out from vLLM's and JetStream's, so that our table is not the judge."""

import socket
from dataclasses import dataclass

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.parser import text_string_to_metric_families

from slipstream_protos import jetstream_pb2 as pb
from slipstream_server.cli.reference import reference_page
from slipstream_server.telemetry.metric_aliases import WithAliases
from slipstream_server.telemetry.metrics import declarations
from tests.support.live import wait_until

COMPLETE = "/v1/completions"


def series(server, name, **labels):
    return [
        sample
        for family in text_string_to_metric_families(server.fetch("/metrics")[1])
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def value(server, name, **labels):
    [only] = series(server, name, **labels)
    return only.value


def test_a_gateway_sees_one_server_whatever_its_replicas(start):
    shape = {"max_model_len": 4000, "page_count": 2000, "max_sequences": 2}
    server = start(shape=shape, replicas=2, step_seconds=0.01)
    request = pb.DecodeRequest(text_content={"text": "a"})
    calls = [server.stub.Decode(request)]
    wait_until(lambda: value(server, "vllm:num_requests_running") == 1)
    assert value(server, "jetstream_slots_used_percentage") == 0.25

    calls += [server.stub.Decode(request) for _ in range(6)]
    wait_until(lambda: value(server, "vllm:num_requests_running") == 4)
    wait_until(lambda: value(server, "vllm:num_requests_waiting") == 3)
    for executor in server.executors:
        executor.unblocked.clear()
    wait_until(lambda: all(executor.blocked for executor in server.executors))
    assert value(server, "jetstream_prefill_backlog_size") == 3
    assert value(server, "jetstream_slots_used_percentage") == 1
    for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
        wait_until(
            lambda name=name: (
                0 < value(server, name) == pytest.approx(server.metric("kv_cache_usage_ratio") / 2)
            )
        )
    assert value(server, "vllm:cache_config_info", block_size="4", num_gpu_blocks="4000") == 1


def test_counters_and_histograms_under_their_other_names(server):
    server.post(COMPLETE, prompt=[1] * 10, max_tokens=3)
    server.post(COMPLETE, prompt=[1] * 10, max_tokens=3, stop_token_ids=[ord("x")])
    expected = {
        "vllm:prompt_tokens_total": 20,
        "vllm:generation_tokens_total": 4,
        "vllm:prefix_cache_queries_total": 20,
        "vllm:prefix_cache_hits_total": 8,
        "vllm:num_preemptions_total": 0,
        "vllm:request_prompt_tokens_sum": 20,
        "vllm:request_generation_tokens_sum": 4,
        "jetstream_request_input_length_sum": 20,
        "jetstream_request_output_length_sum": 4,
        "jetstream_request_success_count_total": 2,
    }
    assert {name: value(server, name) for name in expected} == expected
    assert value(server, "jetstream_request_output_length_bucket", le="2.0") == 1
    assert value(server, "vllm:request_success_total", finished_reason="stop") == 1
    for own, vllm, jetstream in [
        ("queue", "request_queue_time", "queue_duration"),
        ("time_to_first_token", "time_to_first_token", "time_to_first_token"),
        ("time_per_output_token", "request_time_per_output_token", "time_per_output_token"),
        ("request_duration", "e2e_request_latency", "time_per_request"),
    ]:
        seconds = server.metric(f"{own}_seconds_sum")
        assert seconds == value(server, f"vllm:{vllm}_seconds_sum") > 0
        assert seconds == value(server, f"jetstream_{jetstream}_sum")


def test_a_prompt_has_one_length_and_each_of_its_choices_another(server):
    server.post(COMPLETE, prompt=[1] * 10, max_tokens=3, n=2)
    assert server.metric("prompt_length_tokens_count") == 1
    assert server.metric("output_length_tokens_count") == 2


def test_a_hang_up_is_no_success_to_jetstream(server):
    server.executor.unblocked.clear()
    server.openai.completions.create(model="", prompt="a", stream=True).close()
    wait_until(lambda: value(server, "vllm:request_success_total", finished_reason="abort"))
    assert value(server, "jetstream_request_success_count_total") == 0


def test_aliases_have_the_labels_that_dashboards_filter_by(monkeypatch):
    monkeypatch.setenv("HOSTNAME", "slipstream-0")  # As in a pod.
    own = CollectorRegistry()
    Gauge("slipstream_requests_waiting", "", ["replica"], registry=own).labels(0).set(1)
    families = WithAliases(own, "org/model", lambda: None).collect()
    assert {family.name: family.samples[0].labels for family in families} == {
        "slipstream_requests_waiting": {"replica": "0"},
        "vllm:num_requests_waiting": {"model_name": "org/model"},
        "jetstream_prefill_backlog_size": {"id": "slipstream-0"},
        "num_requests_waiting": {"id": "slipstream-0"},
    }


def test_outside_a_container_the_hosts_name_is_not_shown(start, monkeypatch):
    monkeypatch.delenv("HOSTNAME", raising=False)
    ids = set()
    for name in ("someones-laptop", "someones-laptop", "someones-desktop"):
        monkeypatch.setattr(socket, "gethostname", lambda name=name: name)
        ids.add(series(start(), "jetstream_prefill_backlog_size")[0].labels["id"])
    assert len(ids) == 2 and "someone" not in str(ids)


@pytest.mark.parametrize(
    ("model", "is_chosen", "label"),
    [
        ("/home/someone/model", False, "unnamed"),
        ("~/model", False, "unnamed"),
        ("./model", False, "unnamed"),
        ("someone/model", False, "unnamed"),  # It is a folder here.
        ("gs://someone/model", False, "unnamed"),
        ("org/Model-1.5B", False, "org/Model-1.5B"),
        ("llama-3-8b", False, "llama-3-8b"),
        ("someone/model", True, "someone/model"),
    ],
)
def test_a_scraper_gets_a_models_name_and_never_its_path(
    start, tmp_path, monkeypatch, model, is_chosen, label
):
    (tmp_path / "someone/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    server = start(model=model, served_model_name=(model,) * is_chosen)
    assert series(server, "vllm:num_requests_running")[0].labels == {"model_name": label}
    assert (model in server.fetch("/metrics")[1]) == (model == label)
    assert server.post(COMPLETE, model=model, prompt="a", max_tokens=1)[1]["model"] == model


def test_the_reference_names_all_that_a_scrape_has(server):
    page = reference_page()
    for family in text_string_to_metric_families(server.fetch("/metrics")[1]):
        name = family.name.removeprefix("slipstream_") + "_total" * (family.type == "counter")
        assert f"`{name}`" in page


@dataclass
class Untyped:
    hits: int
    """Hits."""


@dataclass
class Suffixed:
    hits_total: Counter
    """Hits."""


@dataclass
class Unitless:
    hit_ratio: Histogram
    """Hits."""


@pytest.mark.parametrize(
    ("kind", "cause"), [(Untyped, "a gauge"), (Suffixed, "leave out"), (Unitless, "buckets")]
)
def test_a_metric_that_is_declared_wrongly_is_refused(kind, cause):
    with pytest.raises(TypeError, match=cause):
        list(declarations(kind))
