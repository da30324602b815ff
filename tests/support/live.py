"""Servers on loopback, with real sockets: in a thread over any executor, or as the real command."""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import openai
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.options import EngineOptions
from slipstream_protos import jetstream_pb2_grpc
from slipstream_server.api.front_end import listening
from slipstream_server.api.ports import address_of, reserve_ports
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.adapters import first_adapters
from slipstream_server.processes.adapter_registry import AdapterRegistry
from slipstream_server.processes.channel import Channel
from slipstream_server.processes.control import FromChild
from slipstream_server.processes.listener import Listener
from slipstream_server.replica.process import Replica, ReplicaArguments
from slipstream_server.routing.replica_client import ReplicaClient
from slipstream_server.routing.router import Router
from slipstream_server.service.adapter_loader import AdapterLoader
from slipstream_server.service.generation_defaults import read_generation_defaults
from slipstream_server.service.model_text import open_template
from slipstream_server.service.service import Service
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer
from tests.support.fake_executor import FakeExecutor

ROOT = str(Path(__file__).parents[2])


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def free_port_pair():
    """The first of two free ports. They are below those that the kernel gives out for port 0."""
    while True:
        port = 20_000 + 2 * secrets.randbelow(6000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def children(server, module):
    """Of a server's supervisor, the oldest first. `module` is "replica" or "api"."""
    found = []
    for child in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # It may be ending.
            found += [child] * (module in " ".join(child.cmdline()[3:4]))
    return sorted(found, key=lambda child: (child.create_time(), child.pid))


def mock_server(replicas, step_seconds, *flags, module="slipstream_bench.targets.mock_executor"):
    """The real processes, over executors that answer with each token's position."""
    words = ["-m", module, replicas, step_seconds, *flags]
    return started([sys.executable, *map(str, words)], {"PYTHONPATH": ROOT})


class Client:
    def __init__(self, http_address, grpc_address):
        self.address = http_address
        self.url = f"http://{http_address}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.grpc_address = grpc_address
        self.channel = grpc.insecure_channel(grpc_address)
        self.stub = jetstream_pb2_grpc.OrchestratorStub(self.channel)

    def fetch(self, path, body=None):
        """The status and the text. Like `curl -d`, this calls a body a form."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(self.url + path, data, timeout=60) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def post(self, path, **body):
        status, text = self.fetch(path, body)
        return status, json.loads(text)

    def events(self, path, **body):
        status, text = self.fetch(path, body | {"stream": True})
        *events, done, rest = (x for x in text.split("\n\n") if x != ": keep-alive")
        assert (status, done, rest) == (200, "data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def send(self, path="/v1/completions", headers=(), **body):
        """Gives the connection, with the reply unread."""
        connection = http.client.HTTPConnection(self.address, timeout=60)
        connection.request("POST", path, json.dumps(body), dict(headers))
        return connection

    def connect(self):
        host, _, port = self.address.rpartition(":")
        return socket.create_connection((host, int(port)), timeout=60)

    def is_empty(self):
        gauges = (
            "requests_running",
            "requests_waiting",
            "kv_cache_usage_ratio",
            "outstanding_tokens",
        )
        return not any(map(self.metric, gauges))

    def by_replica(self, name, count):
        return [self.metric(name, replica=str(index)) for index in range(count)]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"slipstream_{name}" and labels.items() <= sample.labels.items()
        )


def replica_in_thread(stack, executor, options, read_adapter=None):
    """What a replica's process runs, where a test can reach the executor. None restarts it."""
    listener = stack.enter_context(contextlib.closing(Listener()))
    stack.callback(listener.server_end.shutdown, socket.SHUT_RDWR)  # It wakes the waiting thread.
    near, far = socket.socketpair()
    arguments = ReplicaArguments(
        open_executor=lambda: executor, options=options, read_adapter=read_adapter
    )
    replica = Replica(arguments, far)
    threading.Thread(target=replica.run, args=[listener.server_end], daemon=True).start()
    ready = stack.enter_context(Channel(near, FromChild)).receive()
    return ReplicaClient(listener.client_end, ready.engine)


class _RegistryOnTheLoop:
    """Takes the place of the supervisor, and of both ends of the channel to it."""

    def __init__(self, service, base, options, served):
        registry = AdapterRegistry(served, options.max_lora_modules)
        self.loader = AdapterLoader(service, base, options, lambda x: registry.receive(self, x))

    def send(self, message):
        asyncio.get_running_loop().call_soon(self.loader.receive, message)


@contextlib.contextmanager
def in_thread(
    folder,
    *executors,
    model="org/tiny",
    max_queued=100,
    step_timeout=60,
    drain_seconds=0,
    **options,
):
    options = ServerOptions(
        port=0,
        grpc_port=0,
        shutdown_timeout=drain_seconds,
        max_queued_requests=max_queued,
        step_timeout=step_timeout,
        **options,
    )
    tokenizer, stack = load_tokenizer(folder), contextlib.ExitStack()
    read = loader = None
    if lora := executors[0].limits.lora:
        base = find_model(str(folder), with_adapter=True)
        engine = EngineOptions(enable_lora=True, max_loras=lora.slots, max_lora_rank=lora.rank)
        served, read = first_adapters(dataclasses.replace(base, name=model), engine, options)
    router = Router([replica_in_thread(stack, x, options, read) for x in executors], options)
    defaults = read_generation_defaults(folder)
    template = open_template(folder, tokenizer, options.chat_template, options)
    names = options.model_names(model)
    service = Service(names, tokenizer, template, router, defaults, options, options.seed)
    if lora:
        loader = _RegistryOnTheLoop(service, base, options, served).loader
    ports = reserve_ports(options)
    addresses = address_of(ports.http), address_of(ports.grpc)
    ready, stop = threading.Event(), threading.Event()

    async def serve():
        async with listening(service, ports, options, loader):
            ready.set()
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=lambda: uvloop.run(serve()), daemon=True)
    thread.start()
    assert ready.wait(30)
    client = Client(*addresses)
    client.service = service
    client.executor, client.executors, client.begin_shutdown = executors[0], executors, stop.set
    try:
        yield client
    finally:
        client.channel.close()
        for executor in executors:
            if isinstance(executor, FakeExecutor):
                executor.unblocked.set()
        stop.set()
        thread.join(30)
        stack.close()


def command(*arguments, **env):
    """Runs `slipstream` to its end."""
    words = [sys.executable, "-m", "slipstream_server", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | env, timeout=600)


def as_process(*arguments, command=(sys.executable, "-m", "slipstream_server"), env=None, cwd=None):
    return started([*command, "serve", *map(str, arguments), "--grpc-port", "0"], env, cwd)


@contextlib.contextmanager
def running(words, env=None, cwd=None):
    """A process whose `log` gives what it has printed."""
    with tempfile.NamedTemporaryFile() as file:
        process = subprocess.Popen(
            words,
            stdout=file,
            stderr=file,
            env=os.environ | {"SLIPSTREAM_PORT": "0"} | (env or {}),
            cwd=cwd,
        )
        process.log = Path(file.name).read_text
        try:
            yield process
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def started(words, env=None, cwd=None):
    with running(words, env, cwd) as process:

        def addresses():
            assert process.poll() is None, process.log()
            return re.search(r"HTTP on https?://(\S+), gRPC on ([^\s\"]+)", process.log())

        client = Client(*wait_until(addresses, 600).groups())
        client.process, client.log = process, process.log
        with client.channel:
            yield client
