import contextlib

import pytest

from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits


@pytest.fixture
def start(tiny_folder):
    """Starts servers over a fake executor that says "x" for ever, until given a script."""
    with contextlib.ExitStack() as stack:

        def start(*, shape=None, step_seconds=0, replicas=1, **options):
            executor, *others = (
                FakeExecutor(limits(**shape or {}), lambda _: ord("x"), step_seconds)
                for _ in range(replicas)
            )
            client = stack.enter_context(live.in_thread(tiny_folder, executor, *others, **options))
            client.prompts = []

            def script(*tokens):
                """What follows the end of any prompt: the ids, and then "x"."""

                def next_token(context):
                    prompt = next((p for p in client.prompts if context[: len(p)] == p), None)
                    if prompt is None:
                        client.prompts.append(prompt := context)
                    return [*tokens, *b"x" * 64][len(context) - len(prompt)]

                executor.next_token = next_token

            client.script = script
            return client

        yield start


@pytest.fixture
def server(start):
    return start()
