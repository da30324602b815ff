"""Groups a model's layers by the cache that they need, and gives each layer its array.

A group has one page table for all its layers. Layers with full attention are group 0. If windowed
layers have pages of the same shape, they form groups of about as many layers, and all groups share
one set of arrays and one pool of pages, as in vLLM. So the memory goes to whichever group needs it.
Pages of another shape, and recurrent states, have arrays and a pool of their own.
"""

from typing import Literal, NamedTuple

from slipstream_engine.contract import Windows
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.models.config import Attention, ModelConfig
from slipstream_engine.sizes import ceil_div

Pool = Literal["pages", "window_pages", "states"]  # The fields of `contract.CacheCounts`.


class CachePlace(NamedTuple):
    array: int
    group: int = 0


class CacheLayout(NamedTuple):
    arrays: list[tuple[Pool, Attention | DeltaNet]]  # With a layer that shows each one's shape.
    places: list[CachePlace]  # By layer.


def window_groups(config: ModelConfig, max_model_len: int) -> Windows | None:
    """None if all layers should keep every page. A pool of their own is left empty."""
    owners = [x for x in config.softmax_attention if x.kv_source is None]
    windows = [x.window for x in owners if x.window]
    if not windows or max(windows) >= max_model_len:
        return None
    size, full = max(windows), len(owners) - len(windows)
    if not full or len({(x.kv_heads, x.head_size) for x in owners}) > 1:
        return Windows(size=size, groups=1, page_count=0)
    if len(windows) < full:  # Most of such a group's arrays would be padding.
        return None

    def padded_layers(groups: int) -> int:
        return (1 + groups) * max(full, ceil_div(len(windows), groups))

    groups = min(ceil_div(len(windows), full), len(windows) // full, key=padded_layers)
    return Windows(size=size, groups=groups, page_count=None)


def cache_layout(config: ModelConfig, windows: Windows | None) -> CacheLayout:
    arrays: list[tuple[Pool, Attention | DeltaNet]] = []
    places: dict[int, CachePlace] = {}
    windowed, sources = [], {}
    for index, layer in enumerate(config.attention):
        if isinstance(layer, Attention) and layer.kv_source is not None:
            sources[index] = layer.kv_source
        elif isinstance(layer, Attention) and layer.window and windows:
            windowed.append(index)
        else:
            places[index] = CachePlace(len(arrays))
            arrays.append(("states" if isinstance(layer, DeltaNet) else "pages", layer))
    if windows:
        is_shared = windows.page_count is None
        usable = [at for at, (pool, _) in enumerate(arrays) if pool == "pages" and is_shared]
        while len(usable) * windows.groups < len(windowed):
            usable.append(len(arrays))
            arrays.append(("pages" if is_shared else "window_pages", config.attention[windowed[0]]))
        for order, index in enumerate(windowed):
            group, member = divmod(order, len(usable))
            places[index] = CachePlace(usable[member], 1 + group)
    return CacheLayout(arrays, [places[sources.get(x, x)] for x in range(config.layers)])
