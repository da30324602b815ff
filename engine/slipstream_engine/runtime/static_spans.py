"""Spans whose cache is assigned by a fixed rule, for code that runs steps without a scheduler."""

from slipstream_engine.contract import Limits, Span
from slipstream_engine.sizes import ceil_div


def static_span(
    limits: Limits, slot: int, start: int, tokens: tuple[int, ...], length: int, longest_span: int
) -> Span:
    """Each slot has its own part of the cache, as large as `limits.needs(length, longest_span)`."""
    each, end = limits.needs(length, longest_span), ceil_div(start + len(tokens), limits.page_size)
    # The pages are in reverse order, which exposes a kernel that ignores the page table.
    pages = range(slot * each.pages, (slot + 1) * each.pages)[::-1]
    window_pages: tuple[int, ...] = ()
    if windows := limits.windows:
        ring = range(-(slot + 1) * each.window_pages, -slot * each.window_pages)
        ring = ring or pages[ceil_div(length, limits.page_size) :]
        held = range(limits.first_window_page(start) * windows.groups, end * windows.groups)
        window_pages = tuple(ring[index % len(ring)] for index in held)
    return Span(slot, start, tokens, tuple(pages[:end]), window_pages, (slot, slot))
