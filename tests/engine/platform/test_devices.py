"""Choosing the platform, and opening its devices."""

import jax
import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.platform import devices, host


def test_a_missing_tpu_is_an_error_and_chips_are_never_passed_over(monkeypatch, tmp_path):
    for slot, (vendor, device) in enumerate([("0x1ae0", "0x0063")] * 2 + [("0x1ae0", "0x0042")]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(vendor + "\n")
        (tmp_path / str(slot) / "device").write_text(device + "\n")
    assert host.tpu_chip_count(tmp_path) == 2
    monkeypatch.setattr(host.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(host, "tpu_chip_count", lambda: 0)
    with pytest.raises(SetupError, match="no TPU chip"):
        devices.open_devices("tpu", 1)
    monkeypatch.setattr(host, "tpu_chip_count", lambda: 2)
    with pytest.raises(SetupError, match="libtpu is not installed"):
        devices.open_devices("auto", 1)


def test_chips_that_cannot_be_opened_are_an_error_with_a_remedy(monkeypatch):
    def busy(backend):
        raise RuntimeError(
            f"Unable to initialize backend '{backend}': open(/dev/vfio/0): Device or resource busy "
            "(set JAX_PLATFORMS='' to automatically choose an available backend)"
        )

    settings = {}
    monkeypatch.setattr(host, "tpu_chip_count", lambda: 8)
    monkeypatch.setattr(host.importlib.util, "find_spec", lambda name: name == "libtpu")
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax, "devices", busy)
    with pytest.raises(SetupError, match="resource busy; another process holds the chips"):
        devices.open_devices("auto", 1)
    assert settings == {"jax_platforms": "tpu"}
