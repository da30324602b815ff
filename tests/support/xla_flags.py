"""XLA flags that compile for the CPU five times as fast, and give slower programs.

The tiny models run for milliseconds, so compiling is most of their tests' time. Tests of real
checkpoints, of an installed copy and of the compiler's output use `defaults` or `default_options`,
so that they check the programs that users get.
"""

import contextlib
import functools
import os
import subprocess
import sys

import pytest
from jax.stages import Lowered

# Each option's value for compiling quickly, and XLA's default.
_OPTIONS = {
    "xla_backend_optimization_level": (0, 3),
    "xla_cpu_parallel_codegen_split_count": (1, 32),
    "xla_cpu_use_fusion_emitters": (False, True),
    "xla_llvm_disable_expensive_passes": (True, False),
}
_FLAGS = {name: f"--{name}={str(quick).lower()}" for name, (quick, _) in _OPTIONS.items()}


def compile_quickly():
    """Applies to this process, if JAX has not started yet, and to every process that it starts."""
    flags = [*_known_flags(), os.environ.get("XLA_FLAGS", "")]
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()


def default_options():
    """The compiler options that undo `compile_quickly` for one program."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    return {name: default for name, (_, default) in _OPTIONS.items() if _FLAGS[name] in flags}


@contextlib.contextmanager
def defaults():
    """Undoes `compile_quickly` for new processes, and for the engine's programs in this one."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    others = " ".join(flag for flag in flags if flag not in _FLAGS.values())
    options = default_options()
    compile_with_defaults = functools.partialmethod(Lowered.compile, compiler_options=options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", others)
        patch.setattr(Lowered, "compile", compile_with_defaults)
        yield


def _known_flags():
    """XLA's flags change between releases, and it aborts the process on one that it lacks."""
    parse = [sys.executable, "-c", "from jaxlib import xla_client; xla_client.CompileOptions()"]
    env = os.environ | {"XLA_FLAGS": " ".join(_FLAGS.values())}
    complaint = subprocess.run(parse, env=env, capture_output=True, text=True).stderr
    return [flag for name, flag in _FLAGS.items() if name not in complaint]
