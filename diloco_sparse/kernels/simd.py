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
def class_bits(_typing: Any, words: Any, _start: Any, _shift: Any, _base: Any) -> Any:
    """Four masks, one for each bit of the words' classes, from the lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loaded = _load(context, builder, signature.args[0], args[0], args[1])
        classes = _classes(builder, loaded, args[2], args[3])
        bits = (builder.and_(classes, _BYTES([1 << bit] * LANES)) for bit in range(4))
        masks = [builder.bitcast(builder.icmp_unsigned("!=", b, _BYTES(None)), _MASK) for b in bits]
        return context.make_tuple(builder, signature.return_type, masks)

    return types.UniTuple(types.int64, 4)(words, *3 * [types.int64]), emit


@intrinsic
def accumulate(_typing: Any, words: Any, _start: Any) -> Any:
    """Replace the words with their running sums."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = loaded = _load(context, builder, signature.args[0], args[0], args[1])
        for distance in (1, 2, 4, 8, 16, 32):
            # The lane past the last is the first of the second vector, which is zero.
            lanes = ir.VectorType(_INT, LANES)([LANES] * distance + [*range(LANES - distance)])
            sums = builder.add(sums, builder.shuffle_vector(sums, _WORDS(None), lanes))
        builder.store(sums, loaded.operands[0], align=1)
        return context.get_dummy_value()

    return types.none(words, types.int64), emit


@intrinsic
def at_most(_typing: Any, words: Any, _start: Any, _bound: Any) -> Any:
    """How many of the words do not exceed a bound. All must be below 2^15."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _load(context, builder, signature.args[0], args[0], args[1])
        within = builder.icmp_signed("<=", values, _splat(builder, args[2], _WORDS))
        return builder.ctpop(builder.bitcast(within, _MASK))

    return types.int64(words, types.int64, types.int64), emit


@intrinsic
def popcount(_typing: Any, _mask: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


def _load(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    pointer = builder.bitcast(builder.gep(data, [start]), _WORDS.as_pointer())
    return builder.load(pointer, typ=_WORDS, align=1)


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
