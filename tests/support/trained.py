"""A trained model behind the real command, and the openai client's two ways to ask it."""

import contextlib

from openai.lib.streaming.chat import ChatCompletionStreamState

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.options import SourceOptions
from slipstream_server.text.templates.chat_template import find_template_source
from tests.reference import with_fixed_date
from tests.support import live, xla_flags


@contextlib.contextmanager
def serving(model, *flags):
    template = with_fixed_date(find_template_source(find_model(model, SourceOptions()).config))
    small = ["--max-model-len", 1024, "--max-num-seqs", 4, "--max-num-batched-tokens", 32]
    arguments = [model, "--chat-template", template, *small, *flags]
    with xla_flags.defaults(), live.as_process(*arguments) as client:
        yield client


def ask(server, messages, *, stream=False, max_tokens=64, chat_template_kwargs=None, **keys):
    """The greedy choice. A stream's pieces are put together by the client's own code."""
    reply = server.openai.chat.completions.create(
        model=server.openai.models.list().data[0].id,
        messages=messages,
        temperature=0,
        max_tokens=max_tokens,
        stream=stream,
        extra_body={"chat_template_kwargs": chat_template_kwargs or {}},
        **keys,
    )
    if not stream:
        return reply.choices[0]
    state = ChatCompletionStreamState()
    for chunk in reply:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def with_result(question, choice, result):
    """The chat that a client sends back once it has run the choice's one call."""
    [call] = choice.message.tool_calls
    answer = {"role": "tool", "tool_call_id": call.id, "content": result}
    return [*question, choice.message, answer]
