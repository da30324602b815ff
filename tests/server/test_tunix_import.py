"""Tunix is no dependency, so tests/check_tunix.py has the adapter's other tests."""

import importlib
import sys

import pytest


def test_without_tunix_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tunix", None)
    monkeypatch.delitem(sys.modules, "slipstream_server.tunix", raising=False)
    with pytest.raises(ModuleNotFoundError, match="install google-tunix"):
        importlib.import_module("slipstream_server.tunix")
