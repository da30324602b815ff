"""What the service asks of a tokenizer."""

import abc

from slipstream_server.text.tokenizers.special_tokens import Configs, ids_in_configs


class Tokenizer(abc.ABC):
    special_tokens: dict[str, str]  # Such as {"bos_token": "<s>"}.
    added_spellings: dict[int, str]  # The tokens that are matched in a text before the rest.
    longest_token: int  # In characters.
    token_count: int  # One more than the highest id that is not an added token's.
    # Whether a broken character decodes to a U+FFFD for each byte, and a special token breaks one.
    replaces_each_byte = False

    def __init__(self, configs: Configs, special_ids: set[int]) -> None:
        """A subclass calls this once it has set `special_tokens`."""
        self.bos_id = next(iter(self._ids_for("bos", configs)), None)
        self.stop_ids = frozenset(self._ids_for("eos", configs))
        self._special_ids = special_ids
        self._bytes: dict[int, bytes] = {}
        # Detokenizers note here the ordinary tokens that are whole characters, with their text.
        self.whole_texts: dict[int, str] = {}

    @abc.abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def is_special(self, token: int) -> bool:
        return token in self._special_ids

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def opening_bytes(self, token: int) -> bytes | None:
        """What a token adds at the start of a text. None if the next token is at the start too."""
        return self.token_bytes(token)

    @abc.abstractmethod
    def _find_bytes(self, token: int) -> bytes: ...

    def _id_of(self, spelling: str) -> int | None:
        return None

    def _ids_for(self, role: str, configs: Configs) -> list[int]:
        """The tokenizer's own token for a role, then those of the configs."""
        own = self._id_of(self.special_tokens.get(f"{role}_token", ""))
        return ([] if own is None else [own]) + ids_in_configs(configs, role)
