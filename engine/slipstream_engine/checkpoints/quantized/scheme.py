"""What a quantization_config says about each matrix, in the same terms for every library."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from slipstream_engine.quantization import Recipe

Layout = Literal["plain", "packed", "awq", "gptq", "gptq_v2", "mxfp4"]

_BY_GROUP: dict[int, Recipe] = {128: "int4-g128", 64: "int4-g64", 32: "int4-g32"}


class Scheme(NamedTuple):
    layout: Layout
    bits: int
    is_float: bool = False
    # The outputs and the inputs that share a scale. Zero means all of them.
    rows: int = 1
    group: int = 0
    symmetric: bool = True  # Whether every zero point is the middle level.
    act_order: bool = False  # Whether a group's inputs may lie anywhere in the row.

    def recipe(self, inputs: int) -> Recipe | None:
        """The recipe that holds these very weights, if the kernels have one."""
        if self.layout == "mxfp4":
            return "mxfp4"
        is_whole = not 0 < self.group < inputs
        if self.is_float or (self.act_order and not is_whole):
            return None
        if self.bits == 8:
            return "int8" if is_whole and self.symmetric else None
        # A large group repeats its scale over several of the kernels' groups.
        group = inputs if is_whole else self.group
        dividing = (recipe for size, recipe in _BY_GROUP.items() if group % size == 0)
        return next(dividing, "int4-g32" if is_whole else None)

    def __str__(self) -> str:
        if self.is_float:
            return "MXFP4" if self.layout == "mxfp4" else "FP8"
        groups = f" in {'act-order ' * self.act_order}groups of {self.group}" * bool(self.group)
        return f"{'asymmetric ' * (not self.symmetric)}int{self.bits}{groups}"


class Module(NamedTuple):
    """A matrix, as the PyTorch module that a config's patterns are matched against."""

    names: tuple[str, ...]  # Versions of transformers differ.
    # "stack" is a layer's experts in one tensor, which is no Linear. "outer" is a Linear outside
    # the layers, other than the head.
    kind: Literal["linear", "outer", "head", "embedding", "stack"]


class Method(NamedTuple):
    scheme_of: Callable[[Module], Scheme | None]  # None for a matrix that was left as it was.
    # What else the config quantizes, which changes no weight.
    activations: bool = False
    kv_cache: bool = False
    fixes_head: bool = True  # Whether the config alone tells if the head is quantized.
    # The format has no way to store other matrices, so --quantization chooses their recipes.
    only_experts: bool = False


def listed_in(entries: Sequence[str]) -> Callable[[Module], bool]:
    """As transformers reads a list: an entry is a name's end, or a regex for its first parts."""
    ends, starts = tuple(entries), re.compile(rf"({'|'.join(entries)})(\.|$|(?<=\.))")
    return lambda module: any(name.endswith(ends) or starts.match(name) for name in module.names)


def check_bits(bits: float) -> None:
    if bits not in (4, 8):
        raise ValueError(f"{bits:g}-bit weights are not supported, only those in 4 and 8 bits")
