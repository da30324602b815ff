"""C++ kernels, compiled on first use and called through jax.ffi."""
