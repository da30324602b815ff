import pytest

from slipstream_bench import quality
from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host


def test_kernels_that_cannot_run_are_refused_before_the_model_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "processor_flags", frozenset)
    arguments = [str(tmp_path), __file__, "--cpu-kernels", "portable", "--cpu-kernels", "avx2"]
    with pytest.raises(SetupError, match="--cpu-kernels avx2: this processor lacks"):
        quality._quality.main(arguments, standalone_mode=False)
