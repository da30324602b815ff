"""Finds a model's formats for calls and reasoning, from its template or from the user's flags."""

from slipstream_server.config.options import ReasoningParser, ToolCallParser
from slipstream_server.text.tools.output_spec import (
    ARGS,
    BEGIN_CALLS,
    CALL,
    CALLS,
    END_PHI_CALL,
    END_THINK,
    PHI_CALL,
    THINK,
    ReasoningMode,
    ToolCallFormat,
)

_MISTRAL_TAGS = ("[THINK]", "[/THINK]")
# Where a name stands for two formats, the template decides, and otherwise the first holds.
_NAMED: dict[ToolCallParser, list[ToolCallFormat]] = {
    "deepseek_v3": [ToolCallFormat.DEEPSEEK],
    "granite": [ToolCallFormat.GRANITE],
    "hermes": [ToolCallFormat.HERMES],
    "llama3_json": [ToolCallFormat.LLAMA],
    "mistral": [ToolCallFormat.MISTRAL_LIST, ToolCallFormat.MISTRAL],
    "phi4_mini_json": [ToolCallFormat.PHI, ToolCallFormat.FUNCTOOLS],
}


def call_format_of(source: str, parser: ToolCallParser | None) -> ToolCallFormat | None:
    """None if neither the flag nor the template's source gives a format that we can parse."""
    found = _call_format_in(source)
    return _NAMED[parser][0] if parser and found not in _NAMED[parser] else found


def _call_format_in(source: str) -> ToolCallFormat | None:
    if CALLS in source:
        return ToolCallFormat.MISTRAL if ARGS in source else ToolCallFormat.MISTRAL_LIST
    if CALL in source:
        # Some models put XML between the same tags.
        return None if "<function=" in source or "<arg_key>" in source else ToolCallFormat.HERMES
    signs = {
        ToolCallFormat.LLAMA: "ipython" in source and '"parameters"' in source,
        ToolCallFormat.DEEPSEEK: BEGIN_CALLS in source and "```json" in source,
        ToolCallFormat.FUNCTOOLS: "functools[" in source,
        # Phi-4-mini's template writes no call, and has only the marker after its list of tools.
        ToolCallFormat.PHI: END_PHI_CALL in source or "<|/tool|>" in source,
        ToolCallFormat.GRANITE: PHI_CALL in source,
    }
    return next((call_format for call_format, is_there in signs.items() if is_there), None)


def reasoning_tags(source: str, parser: ReasoningParser | None) -> tuple[str, str]:
    is_mistrals = parser == "mistral" if parser else _MISTRAL_TAGS[0] in source
    return _MISTRAL_TAGS if is_mistrals else (THINK, END_THINK)


def reasoning_mode(
    prompt: str,
    source: str,
    parser: ReasoningParser | None,
    *,
    continued: str | None,
    is_constrained: bool,
) -> ReasoningMode:
    """`continued` is the content of the message that the output continues, if there is one."""
    opening, closing = reasoning_tags(source, parser)
    if parser == "none":
        return "never"
    if not (parser or opening in source or closing in source):
        # Such a model may still think. But a grammar that allowed for that would let every other
        # model leave the format that was asked for.
        if is_constrained or (continued and not continued.lstrip().startswith(opening)):
            return "never"
        prompt = ""  # A tag at its end is the client's text.
    if continued:
        return "open" if continued.rfind(opening) > continued.rfind(closing) else "never"
    if prompt.rstrip().endswith(closing):
        return "never"
    # As in vLLM, deepseek_r1 is for models that may leave out the opening tag.
    return "open" if parser == "deepseek_r1" or prompt.rstrip().endswith(opening) else "optional"
