"""The way to the compiler's process and back, and the reading of a program, without libtpu."""

import jax
import jax.numpy as jnp
import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.planning.compiler_process import ask
from slipstream_engine.planning.hlo import Module

PROGRAM = """
import os
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.compiler_process import answer_with

def work(job):
    if job == "bad":
        raise SetupError("as asked")
    return 1 / job, os.environ["TPU_SKIP_MDS_QUERY"]

answer_with(work)
"""


def test_an_answer_a_refusal_and_a_crash(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert ask("stand_in", 2) == (0.5, "1")
    with pytest.raises(SetupError, match="as asked"):
        ask("stand_in", "bad")
    with pytest.raises(SetupError, match="ended with status 1"):
        ask("stand_in", 0)


def test_a_program_that_xla_wrote():
    arguments = jnp.ones((4, 8)), jnp.ones((8, 2), jnp.int8)
    module = Module(jax.jit(lambda x, w: jnp.sort(x @ w)).lower(*arguments).compile().as_text())
    parameters = {x.results[0] for x in module.entry if x.opcode == "parameter"}
    assert parameters == {("f32", (4, 8)), ("s8", (8, 2))}
    assert "sort" in {each.opcode for each in module.everything()}
