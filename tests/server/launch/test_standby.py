"""The process that starts before its work is known."""

import os

import psutil

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.options import EngineOptions, HostOptions
from slipstream_server import worker
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.replicas import Assignment, replica_specs
from slipstream_server.launch.standby import replica_on_standby
from slipstream_server.processes.supervisor import Supervisor
from tests.support import live, starts


def children():
    return {child.pid for child in psutil.Process().children()}


def test_a_lone_replica_runs_in_the_process_that_waited(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", live.ROOT, prepend=os.pathsep)
    monkeypatch.setattr(worker, "import_engine", (tmp_path / "prepared").touch)
    earlier = children()
    with (
        replica_on_standby(EngineOptions(), HostOptions()) as standby,
        Supervisor(ServerOptions(), standby) as supervisor,
    ):
        (waiting,) = children() - earlier
        live.wait_until((tmp_path / "prepared").exists, 120)
        alone = Assignment(open_executor=starts.assignment(starts.alone, earlier).open_executor)
        (spec,) = replica_specs(supervisor, [alone], ModelIdentity(), {})
        supervisor.await_ready([replica := supervisor.add(spec)])
        assert replica.process.pid == waiting


def test_one_that_gets_no_work_is_ended_and_pinned_replicas_have_none():
    earlier = children()
    with replica_on_standby(EngineOptions(), HostOptions()):
        assert children() - earlier
    with replica_on_standby(EngineOptions(data_parallel_size=2), HostOptions()):
        assert not children() - earlier
