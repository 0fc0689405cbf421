"""How this package compiles numba code, and the few instructions that numba lacks."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F, **options: Any) -> F:
    """Compile without the GIL and with strict IEEE arithmetic, cached on disk where possible."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return cast(F, numba.njit(**options)(function))


@intrinsic
def float_bits(_context: Any, _value: Any) -> Any:
    """The bits of an FP32 number."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(types.int32))

    return types.int32(types.float32), emit


@intrinsic
def bits_float(_context: Any, _bits: Any) -> Any:
    """The FP32 number with these bits."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(types.float32))

    return types.float32(types.int32), emit


@intrinsic
def trailing_zeros(_context: Any, _word: Any) -> Any:
    """The index of the lowest set bit of a 64-bit word."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.int64), emit


@intrinsic
def leading_zeros(_context: Any, _word: Any) -> Any:
    """How many bits lie above the highest set bit of a 64-bit word."""

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.int64), emit
