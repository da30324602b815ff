"""Makes Slipstream the rollout engine of Tunix, which must be installed beside it."""

import importlib.util

if not importlib.util.find_spec("tunix"):
    raise ModuleNotFoundError(f"{__name__} needs Tunix: install google-tunix", name="tunix")

from slipstream_server.tunix.rollout import SlipstreamRollout

__all__ = ["SlipstreamRollout"]
