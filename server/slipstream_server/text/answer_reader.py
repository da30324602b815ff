"""Reads an answer's text into pieces, as it arrives."""

from slipstream_server.text.tools import Content, Piece


class AnswerReader:
    def add(self, text: str, *, final: bool) -> list[Piece]:
        return [Content(text)] if text else []
