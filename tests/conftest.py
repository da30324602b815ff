import functools
import gc
import importlib.util
import os
import signal

import jax
import pytest
from hypothesis import settings

from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions
from slipstream_engine.platform import compile_cache, devices, host
from slipstream_engine.runtime import programs
from slipstream_engine.startup.load import load_executor
from tests.support import order, tiny_model, xla_flags

HAS_LIBTPU = bool(importlib.util.find_spec("libtpu"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--tpu", action="store_true", help="run tests/tpu on real chips")
    parser.addoption("--fuzz-seconds", type=float, help="for each parser, on a fresh seed")
    parser.addoption("--require-libtpu", action="store_true", help="fail if it is not installed")
    parser.addoption("--default-xla-flags", action="store_true", help="compile as users do, slowly")


def pytest_configure(config):
    """Before anything starts JAX."""
    # A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, they would ignore this one.
    # JAX's tracing makes many small objects, and at the default threshold it collects very often.
    gc.set_threshold(50_000)
    if config.getoption("require_libtpu") and not HAS_LIBTPU:
        raise pytest.UsageError("these tests need libtpu: install the `tpu` extra")
    if config.getoption("tpu"):
        try:
            devices.open_devices("tpu", 1)
        except SetupError as error:
            raise pytest.UsageError(f"these tests need a TPU ({error})") from error
        return
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    # Each device's interpreter blocks a thread of JAX's pool, which has only one for each core.
    os.environ["PJRT_NPROC"] = "32"
    # OpenBLAS's threads spin in every process that imports NumPy.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    is_xdist_worker = hasattr(config, "workerinput")  # A worker inherits the flags.
    if not is_xdist_worker and not config.getoption("default_xla_flags"):
        xla_flags.compile_quickly()
    # Tests of kernels load no model, and should find their compiled programs in the cache too.
    compile_cache.configure(enabled=True)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests wait for timeouts and other processes a third of the time, which would idle a core."""
    return host.usable_cores() + 1


def pytest_collection_modifyitems(items):
    items.sort(key=order.rank)


def pytest_collection_finish():
    gc.freeze()  # The imported modules stay for good, so no collection needs to visit them.


def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu") and not HAS_LIBTPU:
        pytest.skip("libtpu is not installed")


def pytest_terminal_summary(terminalreporter):
    if skipped := [x for x in terminalreporter.stats.get("skipped", []) if "libtpu" in x.keywords]:
        terminalreporter.write_line(
            f"NOT CHECKED: libtpu is not installed, so tests that need it were skipped "
            f"({len(skipped)}). `make check-tpu` installs it.",
            red=True,
        )


@pytest.fixture
def default_xla_flags():
    """What the test compiles, in its own process or another, is what users would get."""
    with xla_flags.defaults():
        yield


@pytest.fixture
def largest_buckets(monkeypatch):
    """An engine in this process has only the largest bucket of each program, to start sooner."""
    every = programs.start_up_programs

    def few(model, limits):
        stacks = [x for x in every(model, limits) if x.kind == "load_adapter"]
        return [*{x.kind: x for x in every(model, limits) if x not in stacks}.values(), *stacks]

    monkeypatch.setattr(programs, "start_up_programs", few)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_executor(tiny_folder):
    """Gives an executor for the tiny model. Each is built once, since compiling takes seconds.

    It has only the smallest and the largest bucket of each program, unless `every_bucket` is set.
    """

    @functools.cache
    def load(options, every_bucket):
        select = list if every_bucket else programs.smallest_and_largest
        return load_executor(str(tiny_folder), options, select_programs=select)

    def get(every_bucket=False, **changes):
        small = {
            "device": "cpu",
            "dtype": "float32",
            "max_num_seqs": 4,
            "max_num_batched_tokens": 8,
        }
        return load(EngineOptions(**small | changes), every_bucket)

    return get
