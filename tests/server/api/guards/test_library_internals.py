"""What api/guards relies on inside uvicorn and grpcio, which no release of either promises to keep.

An override that is never called, or a flag that nobody reads, raises no error: the limit that it
enforced is simply gone. So each test here checks one assumption, and says where to mend the code.
"""

import asyncio
import contextlib
import importlib
import importlib.metadata
import inspect
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import uvicorn
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha import reflection, reflection_pb2

from slipstream_server.api.guards.grpc_server import create_server
from slipstream_server.config.options import ServerOptions


def expect(condition, package, assumption, file):
    version = importlib.metadata.version(package)
    assert condition, (
        f"api/guards/{file} assumes that {assumption}, which is not true of {package} {version}. "
        "Read that version's source and adapt the guard, or a limit on clients may be lost."
    )


def expect_of_connection(condition, assumption):
    expect(condition, "uvicorn", assumption, "http_connection.py")


@pytest.fixture
def protocol_class():
    module = None
    with contextlib.suppress(ImportError):
        module = importlib.import_module("uvicorn.protocols.http.httptools_impl")
    expect_of_connection(hasattr(module, "HttpToolsProtocol"), "HttpToolsProtocol has not moved")
    return module.HttpToolsProtocol


REQUEST = b"POST /a HTTP/1.1\r\nHost: b\r\ncontent-length: 1\r\n\r\nc"


@contextlib.asynccontextmanager
async def connected(protocol_class):
    """uvicorn's protocol on a socket pair. Its app answers once `may_answer` is set."""
    state = SimpleNamespace(scopes=[], may_answer=asyncio.Event(), answered=asyncio.Event())

    async def app(scope, receive, send):
        state.scopes.append(scope)
        await state.may_answer.wait()
        await send({"type": "http.response.start", "status": 204, "headers": []})
        await send({"type": "http.response.body"})
        state.answered.set()

    config = uvicorn.Config(app, ws="none", lifespan="off", log_config=None, access_log=False)
    server_state = uvicorn.Server(config).server_state
    near, far = socket.socketpair()
    transport, state.protocol = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: protocol_class(config=config, server_state=server_state, app_state={}), near
    )
    with far, contextlib.closing(transport):
        far.setblocking(False)
        state.client = far
        yield state


async def answer(state):
    state.may_answer.set()
    await asyncio.wait_for(state.answered.wait(), 30)


def received(client):
    with contextlib.suppress(BlockingIOError):
        return client.recv(4096)
    return b""


def test_the_parser_calls_the_methods_that_we_override(protocol_class):
    names = ["on_message_begin", "on_headers_complete", "on_body", "on_message_complete"]
    calls = []

    def recorder(name):
        def method(self, *arguments):
            calls.append(name)
            getattr(protocol_class, name)(self, *arguments)

        return method

    async def check():
        subclass = type("Recording", (protocol_class,), {name: recorder(name) for name in names})
        async with connected(subclass) as state:
            expect_of_connection(hasattr(state.protocol, "parser"), "the protocol has `parser`")
            state.protocol.parser.feed_data(REQUEST)
            await answer(state)

    for name in [*names, "shutdown"]:
        expect_of_connection(hasattr(protocol_class, name), f"the protocol has `{name}`")
    asyncio.run(check())
    expect_of_connection(calls == names, f"the parser calls {', '.join(names)}, in that order")


def test_the_attributes_that_we_read_and_set(protocol_class):
    async def check():
        async with connected(protocol_class) as state:
            protocol, apps = state.protocol, []
            for name in ("app", "config", "cycle", "scope", "timeout_keep_alive", "transport"):
                expect_of_connection(hasattr(protocol, name), f"the protocol has `{name}`")
            expect_of_connection(protocol.cycle is None, "`cycle` is None before a request")

            async def replacement(*arguments):
                apps.append(replacement)
                await protocol.config.loaded_app(*arguments)

            protocol.app = replacement
            protocol.data_received(REQUEST)
            cycle = protocol.cycle
            head = getattr(protocol, "url", None), getattr(protocol, "headers", [None])[0]
            expect_of_connection(head == (b"/a", (b"host", b"b")), "`url` and `headers` are bytes")
            for name in ("disconnected", "keep_alive", "response_complete", "response_started"):
                expect_of_connection(
                    getattr(cycle, name, None) is (name == "keep_alive"),
                    f"`cycle.{name}` is a flag",
                )
            expect_of_connection(cycle.chunked_encoding is None, "a reply sets `chunked_encoding`")
            protocol.pause_writing()
            expect_of_connection(protocol.flow.write_paused, "`flow.write_paused` is a flag")
            protocol.resume_writing()
            await answer(state)
            expect_of_connection(apps, "a request goes to the protocol's `app`")
            expect_of_connection(
                state.scopes[0] is cycle.scope is protocol.scope,
                "the app gets `cycle.scope` itself",
            )
            expect_of_connection(
                cycle.response_started and cycle.response_complete, "a reply sets the cycle's flags"
            )

    asyncio.run(check())


@pytest.mark.parametrize(
    ("assumption", "act", "is_answered", "is_closed"),
    [
        ("a connection stays open after a reply", lambda _: None, True, False),
        ("`shutdown` closes after the reply", lambda x: x.shutdown(), True, True),
        ("`keep_alive` is obeyed", lambda x: setattr(x.cycle, "keep_alive", False), True, True),
        (
            "`disconnected` drops a reply",
            lambda x: setattr(x.cycle, "disconnected", 1),
            False,
            False,
        ),
    ],
)
def test_what_ends_a_reply_or_a_connection(protocol_class, assumption, act, is_answered, is_closed):
    async def check():
        async with connected(protocol_class) as state:
            state.protocol.data_received(REQUEST)
            act(state.protocol)
            await answer(state)
            found = bool(received(state.client)), state.protocol.transport.is_closing()
            expect_of_connection(found == (is_answered, is_closed), assumption)

    asyncio.run(check())


def test_empty_data_stops_the_timer_for_idle_connections(protocol_class):
    async def is_closed_when_idle(*later_data):
        async with connected(protocol_class) as state:
            state.protocol.timeout_keep_alive = 0.2
            state.protocol.data_received(REQUEST)
            await answer(state)
            for data in later_data:
                state.protocol.data_received(data)
            await asyncio.sleep(0.3)
            return state.protocol.transport.is_closing()

    found = asyncio.run(is_closed_when_idle()), asyncio.run(is_closed_when_idle(b""))
    expect_of_connection(found == (True, False), "`data_received` stops the keep-alive timer")


def test_uvicorn_takes_signals_only_in_capture_signals_and_stops_when_told():
    class Server(uvicorn.Server):
        capture_signals = contextlib.nullcontext

    async def app(scope, receive, send):
        pass

    async def check():
        server = Server(uvicorn.Config(app, lifespan="off", log_config=None))
        for name in ("started", "should_exit"):
            is_unset = getattr(server, name, None) is False
            expect(is_unset, "uvicorn", f"`Server.{name}` is a flag", "http_server.py")
        handler = signal.getsignal(signal.SIGTERM)
        with socket.create_server(("127.0.0.1", 0)) as bound:
            serving = asyncio.create_task(server.serve([bound]))
            async with asyncio.timeout(30):
                while not server.started:
                    await asyncio.sleep(0.01)
                is_untouched = signal.getsignal(signal.SIGTERM) is handler
                server.should_exit = True
                await serving
        expect(is_untouched, "uvicorn", "only `capture_signals` sets handlers", "http_server.py")

    asyncio.run(check())


def test_grpcio_knows_the_settings_that_we_pass(monkeypatch):
    """grpcio silently ignores an unknown setting, so look for each name in its binary."""
    monkeypatch.setattr(grpc.aio, "server", lambda options, **_: options)
    binary = Path(grpc._cython.cygrpc.__file__).read_bytes()
    for name, _ in create_server(ServerOptions(), None, 0, shared=False):
        expect(name.encode() in binary, "grpcio", f"{name} is a setting", "grpc_server.py")


def test_a_streaming_handler_serves_a_unary_call_and_reads_its_bytes_when_it_chooses():
    async def echo(_, context):
        found = [await context.read(), await context.read() is grpc.aio.EOF]
        await context.write(repr(found).encode())

    async def call():
        server = grpc.aio.server()
        handler = grpc.stream_stream_rpc_method_handler(echo)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("A", {"b": handler})])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                return await channel.unary_unary("/A/b")(b"raw", timeout=30)
        except grpc.RpcError as error:
            return error
        finally:
            await server.stop(0)

    assumption = "a streaming handler with no deserializer can read a unary call's bytes"
    expect(asyncio.run(call()) == b"[b'raw', True]", "grpcio", assumption, "grpc_server.py")
    for name in ("AbortError", "InternalError"):
        expect(hasattr(grpc.aio, name), "grpcio", f"grpc.aio has {name}", "grpc_server.py")


def test_reflection_asks_whatever_pool_it_is_given_for_a_symbol():
    asked = []

    class Pool:
        def FindFileContainingSymbol(self, symbol):
            asked.append(symbol)
            return descriptor_pool.Default().FindFileContainingSymbol(symbol)

    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol="no.Such")
    list(reflection.ReflectionServicer([], Pool()).ServerReflectionInfo([request], None))
    takes_a_pool = "pool" in inspect.signature(reflection.enable_server_reflection).parameters
    assumption = "any object with FindFileContainingSymbol can be the descriptor pool"
    is_true = takes_a_pool and asked == ["no.Such"]
    expect(is_true, "grpcio-reflection", assumption, "grpc_reflection.py")
