"""Numba's decorator, with a cache that cannot be stale. Importing this does not import Numba."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, cast

lazy import numba

from midwatch.detectors.common.compilation import listen_to_compiler
lazy from midwatch.detectors.common.jit_cache import prepare_cache_directory

_CONFIG_LOCK = threading.Lock()


def compile_kernel[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """`numba.njit(**options)`, cached in a directory that depends on the module's imports too."""

    def create_dispatcher(function: Function) -> Function:
        listen_to_compiler()
        config: Any = numba.config
        with _CONFIG_LOCK:
            # A dispatcher reads CACHE_DIR once, when it is created.
            directory = str(prepare_cache_directory(function.__module__))
            configured_directory, config.CACHE_DIR = config.CACHE_DIR, directory
            try:
                return cast("Function", numba.njit(**options)(function))
            finally:
                config.CACHE_DIR = configured_directory

    return create_dispatcher


def lazy_jit[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Import Numba on the first call of `function`. It cannot call another `lazy_jit` function."""

    @cache
    def compile_function() -> Callable[Arguments, Result]:
        return compile_kernel(cache=True, nogil=True, error_model="numpy")(function)

    @wraps(function)
    def call_compiled(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return compile_function()(*args, **kwargs)

    return call_compiled
