"""Compile a program's version for JAX.

JAX writes to no argument, so each version returns the program's results and then the new values of
the arguments that the program writes.
"""

from collections.abc import Callable, Sequence

import jax

from . import jax_arrays, jax_scalars, jax_slices

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

_VERSIONS = vars(jax_arrays) | vars(jax_slices) | vars(jax_scalars)


def bound(name: str, arguments: Sequence) -> Callable:
    """A call that waits for its results. Ints are static, and arrays are already JAX's."""
    static = [k for k, argument in enumerate(arguments) if isinstance(argument, int)]
    placed = [x if k in static else jax.device_put(x) for k, x in enumerate(arguments)]
    function = jax.jit(_VERSIONS[name], static_argnums=static)
    finish = _VERSIONS.get(f"finish_{name}", lambda results: results)  # what `jit` cannot hold
    return lambda: finish(jax.block_until_ready(function(*placed)))
