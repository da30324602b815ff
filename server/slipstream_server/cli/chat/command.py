"""The `slipstream chat` command."""

import contextlib
import sys
from typing import Any

import click

from slipstream_server.cli.chat.client import ChatError, Client
from slipstream_server.cli.chat.text import encoding_fault, printable
from slipstream_server.config.options import ServerOptions

_KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D ends."


@click.command()
@click.argument("message", required=False)
@click.option(
    "--url",
    default=f"http://{ServerOptions.host}:{ServerOptions.port}",
    envvar="SLIPSTREAM_URL",
    help="The server's HTTP address.",
)
@click.option("--api-key", metavar="KEY", help="The server's key.")
@click.option("--model", help="A LoRA adapter's name.  [default: the base model]")
@click.option("--system", help="A system prompt.")
@click.option("--temperature", type=click.FloatRange(min=0), help="[default: the server's]")
@click.option("--max-tokens", type=click.IntRange(min=1), help="The longest answer.")
def chat(
    message: str | None,
    url: str,
    api_key: str | None,
    model: str | None,
    system: str | None,
    **settings: Any,
) -> None:
    """Talk to a running server.

    Given MESSAGE, piped input or both, it prints one answer and ends. Thinking goes to stderr.

    --url can also come from SLIPSTREAM_URL. For that server, or one on this machine, --api-key can
    come from SLIPSTREAM_API_KEY. Piped input must be UTF-8.

    \b
    Examples:
      slipstream chat
      slipstream chat "Summarize this." < notes.txt
    """
    for name, argument in (("MESSAGE", message), ("--system", system), ("--url", url)):
        if fault := encoding_fault(argument or "", sys.getfilesystemencoding().upper()):
            raise click.UsageError(f"{name} {fault}")
    client = Client(url, api_key)
    model = client.model(model)
    given = {name: value for name, value in settings.items() if value is not None}
    conversation = _Conversation(client, given | {"model": model}, system)
    if not sys.stdin.isatty():
        piped = sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape").rstrip()
        if fault := encoding_fault(piped, "UTF-8"):
            raise ChatError(f"the piped input {fault}. Convert it with iconv")
        message = "\n\n".join(filter(None, (message, piped)))
    if message is None:
        _note(f"{model} at {client.url}\n{_KEYS}")
        _converse(conversation)
    elif message.strip():
        conversation.say(message)
    else:
        raise click.UsageError("the message is empty")


class _Conversation:
    def __init__(self, client: Client, settings: dict[str, Any], system: str | None) -> None:
        self.turns: list[dict[str, str]] = []
        self._client, self._settings = client, settings
        self._system_messages = [{"role": "system", "content": system}] if system else []

    def say(self, text: str) -> None:
        """Prints the answer. A turn that fails leaves the history as it was."""
        asked = {"role": "user", "content": text}
        said: list[str] = []
        try:
            finish = self._show([*self._system_messages, *self.turns, asked], said)
        except KeyboardInterrupt:
            if said:  # The user has read the partial answer, and may refer to it.
                self.turns += [asked, {"role": "assistant", "content": "".join(said)}]
            raise
        self.turns += [asked, {"role": "assistant", "content": "".join(said)}]
        if finish == "length":
            _note("The answer reached its token limit, or the end of the context.")

    def _show(self, messages: list[dict[str, str]], said: list[str]) -> str | None:
        finish, thinking = None, False
        deltas = self._client.answer(self._settings | {"messages": messages})
        try:
            for reasoning, content, reason in deltas:
                finish = reason
                if reasoning:
                    thinking = True
                    click.secho(printable(reasoning, err=True), dim=True, nl=False, err=True)
                if content:
                    if thinking:
                        click.echo("\n", err=True)
                    thinking = False
                    said.append(content)
                    click.echo(printable(content), nl=False)
        finally:
            deltas.close()
            if said or thinking:
                click.echo(err=thinking)
        return finish


def _converse(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` line editing, and recall of old lines.)
    while True:
        try:
            match input("> ").strip():
                case "":
                    pass
                case "/clear":
                    conversation.turns.clear()
                    _note("The conversation is forgotten.")
                case word if word.startswith("/") and word[1:].isalpha():
                    _note(f"{word} is not a command. {_KEYS}")
                case text if fault := encoding_fault(text, sys.stdin.encoding.upper()):
                    _note(f"That line {fault}. It was not sent.")
                case text:
                    conversation.say(text)
        except KeyboardInterrupt:
            click.echo()
        except EOFError:
            return click.echo()
        except UnicodeDecodeError:
            _note(f"That line is not {sys.stdin.encoding}, so it was not sent.")
        except ChatError as error:
            click.secho(f"error: {error.message}", fg="red", err=True)
            full = error.code == "context_length_exceeded"
            advice = "Send less, or /clear it." if full else "The up arrow recalls your message."
            _note(f"The conversation is as it was. {advice}")


def _note(text: str) -> None:
    click.secho(printable(text, err=True), dim=True, err=True)
