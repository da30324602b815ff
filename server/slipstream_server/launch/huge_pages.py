"""The line at start-up for a TPU host that lacks transparent huge pages."""

import logging

from slipstream_engine.platform import host

log = logging.getLogger(__name__)


def warn_of_small_pages() -> None:
    if host.lacks_huge_pages():
        log.warning(
            "Transparent huge pages are off, so the TPU may be slow to start and stop. Run: %s",
            host.TURN_ON_HUGE_PAGES,
        )
