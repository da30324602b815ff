"""The pages of the KV cache: who holds them, and which hold a prefix that can be used again."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_key(secret: bytes, cache_salt: str, *, is_long: bool) -> bytes:
    """What comes before a sequence's first page. LongRoPE's two sets of factors make different
    keys and values of the same tokens, so each has its own root."""
    named = bytes([is_long]) + cache_salt.encode()
    return hashlib.blake2b(named, digest_size=32, key=secret).digest()


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all that came before. A collision would hand one user
    another's cache, hence a cryptographic hash."""
    return hashlib.blake2b(previous_key + array("i", tokens).tobytes(), digest_size=32).digest()


class PagePool:
    """A page is in use, idle (full, unheld and findable by its key) or blank."""

    def __init__(self, count: int) -> None:
        self._holders = [0] * count
        self._blank = list(reversed(range(count)))  # A stack, so that warm memory is used again.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The longest idle comes first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def in_use(self) -> int:
        return len(self._holders) - self.free

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of keys, from the first, that the cache has."""
        return [self._page_of[key] for key in itertools.takewhile(self._page_of.__contains__, keys)]

    def take(self, found: Sequence[int], new: int, *, spare: int = 0) -> tuple[int, ...] | None:
        """Holds the pages `found` and `new` more, unless that would leave fewer than `spare`."""
        if new + spare + sum(page in self._idle for page in found) > self.free:
            return None
        for page in found:
            self._idle.pop(page, None)
        pages = (*found, *(self._blank_page() for _ in range(new)))
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Makes a full page findable, unless another with the same content already is."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def release(self, pages: Sequence[int]) -> None:
        # The end goes idle first, and so is evicted first: it is useless without the start.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _blank_page(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
