"""The GRPO example, on the tiny model."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from examples import grpo
from tests.support import tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def two_devices(monkeypatch):
    """The example takes every device, and the tests have more than the tiny model needs."""
    found = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda *_: found)


def test_the_reward_rises_and_the_sampler_follows_the_trainer(tiny_folder):
    def letters(problem, result):
        return sum(ord("a") <= token <= ord("z") for token in result.token_ids) / 4

    # Prompts of three lengths make the batch ragged.
    problems = [grpo.Problem(f"{x} is", "") for x in np.random.default_rng(0).permutation(300)]
    settings = grpo.Settings(steps=20, temperature=0.8, learning_rate=3e-3, eval_every=20)
    rows = list(grpo.train(str(tiny_folder), problems[40:], problems[:40], letters, settings))
    assert [row["step"] for row in rows] == list(range(21))
    assert max(row["logprob_gap"] for row in rows[1:]) < 1e-3
    assert rows[0]["held_out"] < 0.2 and rows[-1]["held_out"] > 0.7


def test_the_script_prints_its_curve(tiny_folder):
    command = [sys.executable, grpo.__file__, "--model", tiny_folder, "--steps", "1"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    before, after = map(json.loads, output.splitlines())
    assert list(before) == ["step", "held_out", "seconds"]
    assert list(after) == ["step", "reward", "logprob_gap", "held_out", "seconds"]


def test_another_family_is_refused(tmp_path):
    with pytest.raises(ValueError, match="forward pass is Llama's"):
        grpo.load(str(tiny_model.write_gemma(tmp_path)))
