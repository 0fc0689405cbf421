"""Operations on 64 16-bit words at once, written as LLVM vectors.

numba's vectoriser does not turn comparisons into bit masks. LLVM lowers these to whatever the
processor has. Each takes a contiguous uint16 array and the index of the first word.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 64
CLASSES = 12
_WORDS, _BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), LANES)
_MASK, _INT = ir.IntType(64), ir.IntType(32)


@intrinsic
def differing(_typing: Any, old: Any, new: Any, _start: Any) -> Any:
    """The mask of the words that differ."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair = (_load(context, builder, signature.args[i], args[i], args[2]) for i in (0, 1))
        return builder.bitcast(builder.icmp_unsigned("!=", *pair), _MASK)

    return types.int64(old, new, types.int64), emit


@intrinsic
def members(_typing: Any, words: Any, _start: Any, _shift: Any, _base: Any, _kind: Any) -> Any:
    """The mask of the words in one class."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = _load(context, builder, signature.args[0], args[0], args[1])
        return _equal(builder, _classes(builder, loaded, args[2], args[3]), args[4])

    return types.int64(words, *4 * [types.int64]), emit


@intrinsic
def tally(_typing: Any, words: Any, _start: Any, _shift: Any, _base: Any, table: Any) -> Any:
    """For every class, `table[class, block + 1] = table[class, block] +` its members here."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = _load(context, builder, signature.args[0], args[0], args[1])
        classes = _classes(builder, loaded, args[2], args[3])
        array = context.make_array(signature.args[4])(context, builder, args[4])
        cell = builder.gep(array.data, [builder.udiv(args[1], _MASK(LANES))])
        for kind in range(CLASSES):
            count = builder.trunc(builder.ctpop(_equal(builder, classes, _MASK(kind))), _INT)
            builder.store(builder.add(builder.load(cell), count), builder.gep(cell, [_INT(1)]))
            cell = builder.gep(cell, [builder.extract_value(array.shape, 1)])
        return context.get_dummy_value()

    return types.none(words, *3 * [types.int64], table), emit


@intrinsic
def at_most(_typing: Any, table: Any, _start: Any, _bound: Any) -> Any:
    """How many of 64 int32 values do not exceed a bound."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(_INT, LANES)
        values = _load(context, builder, signature.args[0], args[0], args[1], kind)
        within = builder.icmp_signed("<=", values, _splat(builder, args[2], kind))
        return builder.ctpop(builder.bitcast(within, _MASK))

    return types.int64(table, types.int64, types.int64), emit


@intrinsic
def popcount(_typing: Any, _mask: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


def _load(
    context: Any, builder: Any, array_type: Any, array: Any, start: Any, kind: Any = _WORDS
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    pointer = builder.bitcast(builder.gep(data, [start]), kind.as_pointer())
    return builder.load(pointer, typ=kind, align=1)


def _splat(builder: Any, value: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(None), builder.trunc(value, kind.element), _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))


def _classes(builder: Any, words: Any, shift: Any, base: Any) -> Any:
    """`clamp(((word & 0x7FFF) >> shift) - base, 0, CLASSES - 1)`, as bytes."""
    magnitudes = builder.and_(words, _splat(builder, _MASK(0x7FFF), _WORDS))
    exponents = builder.trunc(builder.lshr(magnitudes, _splat(builder, shift, _WORDS)), _BYTES)
    low, top = _splat(builder, base, _BYTES), _splat(builder, _MASK(CLASSES - 1), _BYTES)
    above = builder.sub(
        builder.select(builder.icmp_unsigned(">", exponents, low), exponents, low), low
    )
    return builder.select(builder.icmp_unsigned("<", above, top), above, top)


def _equal(builder: Any, classes: Any, kind: Any) -> Any:
    equal = builder.icmp_unsigned("==", classes, _splat(builder, kind, _BYTES))
    return builder.bitcast(equal, _MASK)
