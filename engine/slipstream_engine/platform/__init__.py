"""The machine and JAX on it: devices, the compile cache, the profiler and progress reports."""
