"""tanh of a ``Vector``, which Numba lacks, accurate to a few ULP. NaN propagates."""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from chaoscast.backends.cpu.kernels.simd import emit_fma

# tanh x = x P(x²) / Q(x²), highest power first: a minimax fit of the relative error for |x| <= 9.
_NUMERATOR = (1.3419825e-08, 2.0661265e-05, 3.4989962e-03, 0.13383980, 1.0)
_DENOMINATOR = (7.8047306e-07, 3.2910386e-04, 2.5890207e-02, 0.46717302, 1.0)
# P and Q for |x| <= 2, which covers most activations with half as many terms.
_SMALL_LIMIT = 2.0
_SMALL_POLYNOMIALS = (9.66757481e-04, 0.109615271, 1.0), (1.52858361e-02, 0.442947675, 1.0)
_EXPM1_OVER_X = tuple(1 / math.factorial(order) for order in range(13, 0, -1))


def _splat(like: Any, value: float) -> Any:
    return like.type([like.type.element(value)] * like.type.count)


def _emit_clamp(builder: Any, x: Any, bound: float) -> Any:
    for comparison, limit in ((">", _splat(x, bound)), ("<", _splat(x, -bound))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    return x


def _emit_polynomial(builder: Any, coefficients: Sequence[float], x: Any) -> Any:
    total = _splat(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = emit_fma(builder, total, x, _splat(x, coefficient))
    return total


def _emit_rational(builder: Any, x: Any, *polynomials: Sequence[float]) -> Any:
    square = builder.fmul(x, x)
    numerator, denominator = (_emit_polynomial(builder, terms, square) for terms in polynomials)
    return builder.fdiv(builder.fmul(numerator, x), denominator)


def _emit_tanh32(builder: Any, x: Any) -> Any:
    is_large = builder.fcmp_ordered(">", builder.fmul(x, x), _splat(x, _SMALL_LIMIT**2))
    mask = builder.bitcast(is_large, ir.IntType(x.type.count))
    result = cgutils.alloca_once(builder, x.type)
    with builder.if_else(builder.icmp_unsigned("==", mask, mask.type(0)), True) as (small, large):
        with small:
            builder.store(_emit_rational(builder, x, *_SMALL_POLYNOMIALS), result)
        with large:
            builder.store(
                _emit_rational(builder, _emit_clamp(builder, x, 9.0), _NUMERATOR, _DENOMINATOR),
                result,
            )
    return builder.load(result)


def _emit_tanh64(builder: Any, x: Any) -> Any:
    """Emit e / (e + 2), with e = expm1(2x)."""
    x = _emit_clamp(builder, builder.fadd(x, x), 40.0)
    integers = ir.VectorType(ir.IntType(64), x.type.count)
    # Adding this rounds x / ln 2 to an integer n, and leaves 2^n's exponent in the low bits.
    rounding_bias = _splat(x, 1.5 * 2.0**52 + 1023)
    shifted = emit_fma(builder, x, _splat(x, 1 / math.log(2)), rounding_bias)
    remainder = emit_fma(builder, builder.fsub(shifted, rounding_bias), _splat(x, -math.log(2)), x)
    exponent = builder.shl(builder.bitcast(shifted, integers), integers([52] * x.type.count))
    power = builder.bitcast(exponent, x.type)
    series = builder.fmul(_emit_polynomial(builder, _EXPM1_OVER_X, remainder), remainder)
    expm1 = emit_fma(builder, series, power, builder.fsub(power, _splat(x, 1.0)))
    return builder.fdiv(expm1, builder.fadd(expm1, _splat(x, 2.0)))


@intrinsic
def tanh(typing_context: Any, vector: Any) -> Any:
    """Return the elementwise tanh."""
    emit_tanh = _emit_tanh32 if vector.dtype.bitwidth == 32 else _emit_tanh64
    return vector(vector), lambda context, builder, _, arguments: emit_tanh(builder, *arguments)
