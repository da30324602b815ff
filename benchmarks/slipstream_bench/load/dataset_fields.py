"""The names that data sets and request logs give to their fields."""

import ast
import contextlib
import json
import re
from typing import Any

# In each group, the first name that a record has is used.
CHATS = ("conversations", "conversation", "messages")
LISTS = ("turns", "prompt_token_ids", "input_ids", "token_ids")
PROMPTS = ("prompt", "question", "instruction", "input", "text", "inputs", *LISTS)
ASKING = (*PROMPTS, *CHATS)
SYSTEMS = ("system", "system_prompt", "instructions")
TOOLS = ("tools", "functions")
ANSWERS = ("completion", "response", "answer", "output")
LENGTHS = (
    *("output_len", "output_tokens", "completion_tokens", "max_tokens"),
    *("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"),
)
# The fields of these objects count as the record's own, as with a line of OpenAI's batch files.
WRAPPERS = ("request", "body", "params", "parameters", "sampling_params", "options", "usage")
# These would change the server's work, so a result that leaves one out has a doubt.
SETTINGS = frozenset(
    (
        *("temperature", "top_p", "top_k", "min_p", "do_sample", "n", "best_of", "min_tokens"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"),
        *("stop", "stop_sequences", "stop_token_ids", "logit_bias", "logprobs", "top_logprobs"),
        *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
        *("tool_choice", "function_call", "reasoning_effort", "chat_template_kwargs", "echo"),
        *("suffix", "previous_response_id", *TOOLS, *SYSTEMS),
    )
)


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def fields_of(record: Any, what: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"{what} must be an object, not {json.dumps(record)[:40]}")
    return {plain_name(name): value for name, value in record.items()}


def decoded(cell: str) -> Any:
    """The list or object that a text spells, in JSON or as pandas writes one, or else the text."""
    if not cell.lstrip().startswith(("[", "{", "null")):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        # NumPy writes no commas, and Python would join its texts into one.
        if cell.startswith(("['", '["', "[{'", "{'")) and repr(x := ast.literal_eval(cell)) == cell:
            return json.loads(json.dumps(x))
    return cell


def sendable(text: str) -> str:
    """A lone surrogate cannot be sent as UTF-8."""
    return text.encode(errors="replace").decode()


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) is int for x in value)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(x, dict) and x.keys() & {"role", "from"} and x.keys() & {"content", "value"}
        for x in value
    )


def is_parts(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(x, dict) and x.get("type") in ("text", "input_text") and "text" in x
        for x in value
    )


def is_reply(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"body", "choices", "usage"})
