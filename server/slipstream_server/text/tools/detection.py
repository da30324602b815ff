"""Finds a model's formats for calls and reasoning, from its template or from the user's flags."""

from slipstream_server.config.options import ReasoningParser, ToolCallParser
from slipstream_server.text.tools.output_spec import (
    ARGS,
    BEGIN_CALLS,
    CALL,
    CALLS,
    CHANNEL,
    EMPTY_ANALYSIS,
    END_PHI_CALL,
    FUNCTION,
    GEMMA_CALL,
    GEMMA_TAGS,
    HARMONY_TAGS,
    MESSAGE,
    MISTRAL_TAGS,
    PHI_CALL,
    THINK_TAGS,
    ReasoningMode,
    ReasoningTags,
    ToolCallFormat,
)

_NAMED_TAGS = {"gemma4": GEMMA_TAGS, "mistral": MISTRAL_TAGS, "openai_gptoss": HARMONY_TAGS}
# Where a name stands for two formats, the template decides, and otherwise the first holds.
_NAMED: dict[ToolCallParser, list[ToolCallFormat]] = {
    "deepseek_v3": [ToolCallFormat.DEEPSEEK],
    "gemma4": [ToolCallFormat.GEMMA],
    "granite": [ToolCallFormat.GRANITE],
    "hermes": [ToolCallFormat.HERMES],
    "llama3_json": [ToolCallFormat.LLAMA],
    "mistral": [ToolCallFormat.MISTRAL_LIST, ToolCallFormat.MISTRAL],
    "openai": [ToolCallFormat.HARMONY],
    "phi4_mini_json": [ToolCallFormat.PHI, ToolCallFormat.FUNCTOOLS],
    "qwen3_coder": [ToolCallFormat.QWEN_XML],
    "qwen3_xml": [ToolCallFormat.QWEN_XML],
}


def call_format_of(source: str, parser: ToolCallParser | None) -> ToolCallFormat | None:
    """None if neither the flag nor the template's source gives a format that we can parse."""
    found = _call_format_in(source)
    return _NAMED[parser][0] if parser and found not in _NAMED[parser] else found


def _call_format_in(source: str) -> ToolCallFormat | None:
    if CHANNEL in source and MESSAGE in source:
        return ToolCallFormat.HARMONY
    if GEMMA_CALL in source:
        return ToolCallFormat.GEMMA
    if CALLS in source:
        return ToolCallFormat.MISTRAL if ARGS in source else ToolCallFormat.MISTRAL_LIST
    if CALL in source:
        # Some models put XML between the same tags.
        if FUNCTION in source and "<parameter=" in source:
            return ToolCallFormat.QWEN_XML
        return None if FUNCTION in source or "<arg_key>" in source else ToolCallFormat.HERMES
    signs = {
        ToolCallFormat.LLAMA: "ipython" in source and '"parameters"' in source,
        ToolCallFormat.DEEPSEEK: BEGIN_CALLS in source and "```json" in source,
        ToolCallFormat.FUNCTOOLS: "functools[" in source,
        # Phi-4-mini's template writes no call, and has only the marker after its list of tools.
        ToolCallFormat.PHI: END_PHI_CALL in source or "<|/tool|>" in source,
        ToolCallFormat.GRANITE: PHI_CALL in source,
    }
    return next((call_format for call_format, is_there in signs.items() if is_there), None)


def reasoning_tags(source: str, parser: ReasoningParser | None) -> ReasoningTags:
    if parser:
        return _NAMED_TAGS.get(parser, THINK_TAGS)
    return next((tags for tags in _NAMED_TAGS.values() if tags.opening in source), THINK_TAGS)


def reasoning_mode(
    prompt: str,
    source: str,
    parser: ReasoningParser | None,
    *,
    continued: str | None,
    is_constrained: bool,
) -> ReasoningMode:
    """`continued` is the content of the message that the output continues, if there is one."""
    opening, closing, label, recurs = tags = reasoning_tags(source, parser)
    if parser == "none":
        return "never"
    if tags is HARMONY_TAGS:  # Each message says what it is, so only a grammar rules it out.
        return "never" if is_constrained and prompt.endswith(EMPTY_ANALYSIS) else "optional"
    if not (parser or opening in source or closing in source):
        # Such a model may still think. But a grammar that allowed for that would let every other
        # model leave the format that was asked for.
        if is_constrained or (continued and not continued.lstrip().startswith(opening)):
            return "never"
        prompt = ""  # A tag at its end is the client's text.
    if continued:
        return "open" if continued.rfind(opening) > continued.rfind(closing) else "never"
    if prompt.rstrip().endswith(closing):
        return "optional" if recurs and not is_constrained else "never"
    is_open = prompt.rstrip().endswith(opening + label)
    # As in vLLM, deepseek_r1 is for models that may leave out the opening tag.
    return "open" if parser == "deepseek_r1" or is_open else "optional"
