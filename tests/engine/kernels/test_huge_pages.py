import weakref

import jax
import numpy as np

from slipstream_engine.kernels.cpu import huge_pages


def test_copies_share_slabs_without_overlap_and_free_them(monkeypatch):
    monkeypatch.setattr(huge_pages, "_SLAB_BYTES", 2 << 20)
    monkeypatch.setattr(huge_pages, "_slabs", huge_pages._Slabs())
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 999, (301, n), np.int32).T for n in (5, 700, *[333] * 7)]
    copies = list(map(huge_pages.copy_to_huge_pages, arrays))
    assert all(map(np.array_equal, copies, arrays))
    assert copies[2].base is copies[3].base is not copies[-1].base
    # If JAX made its own copy, that would be in ordinary pages.
    assert jax.device_put(copies[3]).unsafe_buffer_pointer() == copies[3].ctypes.data
    slab = weakref.ref(copies[-1].base)
    del copies
    assert slab() is None
