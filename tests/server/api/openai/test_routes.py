"""The tokenizer's routes, the docs, request ids and CORS, over real sockets."""

import http.client
import importlib.metadata
import json
import urllib.request

import click
import jsonschema
import pytest
from click.testing import CliRunner

from slipstream_server.api.http.examples import EXAMPLES
from slipstream_server.config.flags import option_flags
from slipstream_server.config.options import ApiOptions
from tests.support.tiny_model import BOS, EOS, TEMPLATE

HI = [{"role": "user", "content": "hi"}]
ROOMY = {"max_model_len": 1024, "page_count": 512, "max_step_tokens": 256}
SITE = "http://localhost:3000"


def exchange(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(server.address, timeout=30)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    response.read()
    connection.close()
    return response


def test_a_text_goes_to_ids_and_back_with_its_special_tokens(server):
    ids = [BOS, *"é!".encode(), EOS]
    _, reply = server.post("/tokenize", prompt="é!</s>", return_token_strs=True)
    spelled = ["<s>", "\\xc3", "\\xa9", "!", "</s>"]
    assert reply == {"count": 5, "max_model_len": 64, "tokens": ids, "token_strs": spelled}
    assert server.post("/detokenize", tokens=ids) == (200, {"prompt": "<s>é!</s>"})
    assert server.post("/detokenize", tokens=[]) == (200, {"prompt": ""})


def test_what_an_evaluation_harness_asks_of_a_remote_tokenizer(server):
    info = json.loads(server.fetch("/tokenizer_info")[1])
    assert (info["bos_token"], info["chat_template"]) == ("<s>", TEMPLATE)
    for text, ids in ((info["eos_token"], [EOS]), ("", []), ("a" * 5000, [97] * 5000)):
        assert server.post("/tokenize", prompt=text, add_special_tokens=False)[1]["tokens"] == ids


def test_a_chat_is_tokenized_as_it_would_be_answered(start):
    server = start(shape=ROOMY)
    server.script()
    chat = {"messages": HI, "tools": [{"type": "function", "function": {"name": "look_up"}}]}
    server.post("/v1/chat/completions", max_tokens=1, **chat)
    tokens = server.post("/tokenize", **chat)[1]["tokens"]
    assert [tokens] == server.prompts and b"look_up" in bytes(tokens[1:])


def test_bad_input_and_routes_that_we_lack_are_named(server, subtests):
    for path, body, expected, cause in [
        ("/tokenize", {}, 400, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": HI}, 400, "either prompt or messages"),
        ("/tokenize", {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
        ("/tokenize", {"prompt": "a" * 2**21}, 400, "characters"),
        ("/tokenize", {"prompt": "a", "model": "gpt-4"}, 404, "'gpt-4' is not served"),
        ("/detokenize", {"tokens": [1, 1001]}, 400, "token id 1001"),
        ("/detokenize", {"tokens": [-1]}, 400, "token id -1"),
        ("/detokenize", {"tokens": ["a"]}, 400, "tokens.0"),
        ("/v1/embeddings", {}, 404, "embeddings are not supported"),
        ("/v1/score", {}, 404, "rerankers and reward models are not served"),
        ("/v1/audio/speech", {}, 404, "audio is not supported"),
        ("/v1/images/generations", {}, 404, "images and video are not supported"),
        ("/v1/responses/resp_1", None, 404, "not stored"),
        ("/v1/responses", None, 405, "Method Not Allowed"),
    ]:
        with subtests.test(cause):
            status, text = server.fetch(path, body)
            assert status == expected and cause in json.loads(text)["error"]["message"]


def test_the_version(server):
    expected = {"version": importlib.metadata.version("slipstream")}
    assert json.loads(server.fetch("/version")[1]) == expected


def test_every_example_in_the_docs_fits_its_schema_and_runs(start, subtests):
    server = start(shape=ROOMY)
    document = json.loads(server.fetch("/openapi.json")[1])
    posts = {path: each["post"] for path, each in document["paths"].items() if "post" in each}
    assert posts.keys() == {x for x in EXAMPLES if "lora" not in x and "embeddings" not in x}
    for path, operation in posts.items():
        content = operation["requestBody"]["content"]["application/json"]
        schema = content["schema"] | {"components": document["components"]}
        validator = jsonschema.Draft202012Validator(schema)
        assert content["examples"] and not validator.is_valid({"model": 1})
        for name, example in content["examples"].items():
            with subtests.test(f"{path}: {name}"):
                validator.validate(example["value"])
                status, text = server.fetch(path, example["value"])
                assert status == 200 and '"error":{' not in text, text


def test_the_docs_take_the_key_as_a_browsers_password_and_nothing_else_does(start):
    server, password = start(api_key="secret"), {"Authorization": "Basic OnNlY3JldA=="}
    assert exchange(server, "GET", "/docs").headers["WWW-Authenticate"].startswith("Basic ")
    paths = ("/docs", "/openapi.json", "/version")
    assert [exchange(server, "GET", x, **password).status for x in paths] == [200, 200, 401]
    asked = urllib.request.Request(f"{server.url}/openapi.json", headers=password)
    document = json.load(urllib.request.urlopen(asked))
    assert document["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            refused = exchange(server, method.upper(), path).status == 401
            assert (
                refused
                == ("security" in operation)
                == (path not in ("/health", "/livez", "/readyz", "/metrics"))
            )


def test_every_reply_has_one_request_id_of_its_own(start, monkeypatch):
    server, key = start(api_key="secret"), {"Authorization": "Bearer secret"}
    monkeypatch.setattr("slipstream_server.api.openai.tokens.tokenizer_info", lambda _: 1 / 0)
    stream = {"prompt": "a", "stream": True}
    replies = [
        exchange(server, "POST", "/v1/completions", stream, **key),
        exchange(server, "POST", "/v1/completions", stream, **key),
        exchange(server, "POST", "/v1/completions", {"prompt": 1}, **key),
        exchange(server, "GET", "/version"),
        exchange(server, "GET", "/nowhere", **key),
        exchange(server, "GET", "/tokenizer_info", **key),
    ]
    assert [reply.status for reply in replies] == [200, 200, 400, 401, 404, 500]
    ids = [each for reply in replies for each in reply.headers.get_all("x-request-id")]
    assert len(ids) == len(set(ids)) == len(replies)


def test_a_clients_request_id_is_echoed_if_it_is_sane(server):
    def reply_to(given):
        return exchange(server, "GET", "/health", X_Request_Id=given).headers["x-request-id"]

    assert reply_to("trace-7") == "trace-7"
    assert all(reply_to(odd).startswith("req_") for odd in ("", "two words", "é", "a" * 129))


def allowed(server, origin):
    """Whom a preflight and an error let in. Neither request has the key."""
    asks = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-any"}
    preflight = exchange(server, "OPTIONS", "/v1/responses", Origin=origin, **asks)
    error = exchange(server, "POST", "/v1/responses", Origin=origin)
    assert error.status == 401
    return preflight.status, *(x.headers["access-control-allow-origin"] for x in (preflight, error))


def test_cors_is_off_until_origins_are_named(start):
    assert allowed(start(api_key="secret"), SITE) == (401, None, None)
    assert allowed(start(api_key="secret", allowed_origins=("*",)), SITE) == (200, "*", "*")
    server = start(api_key="secret", allowed_origins=(SITE,))
    assert allowed(server, SITE) == (200, SITE, SITE)
    assert allowed(server, "http://localhost:3001") == (400, None, None)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (None, "()"),
        ("*", "('*',)"),
        ("HTTP://A:1/, https://b", "('http://a:1', 'https://b')"),
        ('["http://a"]', "('http://a',)"),
        ("localhost:3000", "'localhost:3000' is neither"),
        ("http://a/page", "'http://a/page' is neither"),
    ],
)
def test_the_spellings_of_allowed_origins(given, said):
    command = click.command()(
        option_flags(ApiOptions)(lambda **flags: print(flags["allowed_origins"]))
    )
    assert said in CliRunner().invoke(command, ["--allowed-origins", given] if given else []).output
