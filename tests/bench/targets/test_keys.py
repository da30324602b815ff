"""Which server gets which secret."""

import json
import sys

import grpc
import pytest
from aiohttp import web

from slipstream_bench.recipes.schema import Server
from slipstream_bench.targets import servers
from slipstream_bench.targets.peers import launch_peer
from slipstream_engine.errors import SetupError
from tests.bench.support import call, jetstream, mock

SMALL = ("--num-prompts", 1, "--output-len", 2)
VARIABLE = "SLIPSTREAM_BENCH_API_KEY"


@pytest.fixture(autouse=True)
def keys_of_other_servers(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "of-openai")
    monkeypatch.setenv("SLIPSTREAM_API_KEY", "of-our-server")
    monkeypatch.delenv(VARIABLE, raising=False)


def over_http(seen):
    return mock(gate=lambda request: seen.add(request.headers.get("Authorization")))


def over_grpc(seen):
    return jetstream(lambda x: seen.add(dict(x.invocation_metadata()).get("authorization")))


@pytest.mark.parametrize("listening", [over_http, over_grpc])
@pytest.mark.parametrize("command", [("run",), ("sweep", "--concurrency", 1)])
def test_only_a_key_given_for_the_benchmark_is_sent(monkeypatch, tmp_path, listening, command):
    def sent(*flags):
        with listening(seen := set()) as url:
            call(*command, "--base-url", url, *SMALL, "--out", tmp_path / "a.json", *flags)
        assert "for-this" not in (tmp_path / "a.json").read_text()
        return seen

    assert sent() == {None}
    monkeypatch.setenv(VARIABLE, "for-this\n")
    assert sent() == {"Bearer for-this"}
    assert sent("--api-key", "for-this-run") == {"Bearer for-this-run"}


def test_compare_sends_each_server_its_own_key_alone(monkeypatch):
    def sent(*flags, fails=False):
        with over_http(first := set()) as a, over_grpc(second := set()) as b:
            shown = call("compare", a, b, "--rounds", 2, *SMALL, *flags, fails=fails)
        assert ("a key of its own" in shown) == fails
        return first, second

    assert sent() == ({None}, {None})
    assert sent("--api-key", "a", "--api-key", "-") == ({"Bearer a"}, {None})
    monkeypatch.setenv(VARIABLE, "a")
    assert sent(fails=True) == (set(), set())
    monkeypatch.setenv(VARIABLE, "a b")
    assert sent() == ({"Bearer a"}, {"Bearer b"})


def test_a_refusal_says_how_to_give_the_key():
    with (
        mock(gate=lambda _: web.Response(status=401, text="one\ntwo")) as a,
        jetstream(lambda context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")) as b,
    ):
        for url in (a, b):
            assert f"--api-key or {VARIABLE}" in call("run", "--base-url", url, fails=True)


def test_a_key_that_cannot_be_sent_is_refused_and_not_shown():
    with mock() as url:
        shown = call("run", "--base-url", url, "--api-key", "hush\nhush", fails=True)
    assert "printable ASCII" in shown and "hush" not in shown


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_redirect_takes_neither_key_nor_prompts_elsewhere(method):
    def redirect(request):
        if request.method == method:
            return web.Response(status=307, headers={"Location": elsewhere + request.path})

    with over_http(seen := set()) as elsewhere, mock(gate=redirect) as url:
        shown = call("run", "--base-url", url, *SMALL, fails=True)
    assert not seen and f"redirects to {elsewhere}" in shown


def test_a_server_that_we_start_gets_only_the_secrets_that_it_needs(monkeypatch, tmp_path):
    secret = (VARIABLE, "AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "PGPASSWORD", "DATABASE_URL")
    plain = {"OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM"}
    for name in (*secret, *plain, "HF_TOKEN"):
        monkeypatch.setenv(name, "db://a:b@c" if name == "DATABASE_URL" else "1")
    (tmp_path / "llama.cpp").mkdir()
    for name in ("llama-server", "m-q8_0.gguf", "version"):
        (tmp_path / "llama.cpp" / name).touch()

    def given_to(launch):
        script = "import json, os; print(json.dumps(list(os.environ)))"
        launch = launch._replace(command=[sys.executable, "-c", script])
        with pytest.raises(SetupError) as ended, servers.started(launch, "it"):
            pass
        names = json.loads(str(ended.value).partition(": ")[2])
        return {*names} & {*secret, *plain, "HF_TOKEN", "OPENAI_API_KEY"}

    assert given_to(servers.slipstream("m", [])) == {*plain, "HF_TOKEN"}
    assert given_to(launch_peer(Server(peer="llama.cpp"), "m", tmp_path)) == plain
