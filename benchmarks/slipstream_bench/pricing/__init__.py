"""The time that a TPU would take over one step, projected from its compiler's output.

docs/projection.md gives the rules. Importing this package does not import JAX.
"""

from slipstream_bench.pricing.prices import Prices, compiled_prices
from slipstream_bench.pricing.rules import PARTS

__all__ = ["PARTS", "Prices", "compiled_prices"]
