"""Elementwise operators, reductions and products."""

import numpy as np
from scipy.special import expit, logsumexp

from reference_cases.drawing import case, recipe


@recipe(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
)
def unary(d):
    x = d.x(*d.shape(empty=True))
    if d.is_float and x.size > 8:
        x.flat[:6] = [0, 0.5, -2.5, 1, 60, -60] if d.op_type != "Exp" else 0
    if d.op_type in ("IsInf", "IsNaN") and x.size > 3:
        x.flat[:3] = np.array([np.inf, -np.inf, np.nan]).astype(d.dtype)
    return case(
        x,
        **{name: d.factor() for name in ("alpha", "beta", "gamma", "bias", "lambd")},
        **{name: d.flag() for name in ("detect_negative", "detect_positive")},
        approximate=d.pick(None, "tanh"),
        consumed_inputs=d.maybe([0]),
    )


@recipe("Expm1 Log1p")
def near_zero(d):
    return case(d.x(*d.shape(), low=-0.9), expected=lambda x: np.exp(x) - 1 if d.op_type == "Expm1" else np.log(1 + x))


@recipe("Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Or Pow Sub Xor")
def binary(d):
    shape = d.shape(1, empty=d.version >= 7)
    make = d.tied if d.op_type.endswith("Equal") else d.x
    right = d.positive if d.op_type == "Div" else make
    if d.version >= 7:
        return case(make(*d.narrowed(shape)), right(*d.narrowed(shape)))
    axis = d.int(0, len(shape) - 1)
    end = d.int(axis, len(shape))
    left, right = make(*shape), right(*shape[axis:end])
    equivalent = case(left, right.reshape(right.shape + (1,) * (len(shape) - end)))
    return case(left, right, broadcast=1, axis=axis if end < len(shape) else d.maybe(axis), equivalent=equivalent)


@recipe("Pow")
def power(d):
    if d.version < 12:
        return binary(d)
    exponents = d.pick(np.float32, np.float64, np.int8, np.int16, np.int64, np.uint8, np.uint64)
    shape = d.shape()
    base, exponent = d.x(*shape), d.indices(d.narrowed(shape), 0, 4, exponents)
    return case(base, exponent, equivalent=case(base, exponent.astype(np.int64)))


@recipe("Mod")
def remainder(d):
    shape, signs = d.shape(), (1,) if d.dtype.kind == "u" else (1, -1)
    divisor = d.typed(d.indices(d.narrowed(shape), 1, 3) * d.pick(*signs))
    return case(d.x(*shape, low=-9, high=9), divisor, fmod=1 if d.is_float and d.version < 28 else d.flag())


@recipe("BitShift")
def shift(d):
    shape = d.shape()
    return case(d.x(*shape, low=-9, high=9), d.tied(*d.narrowed(shape)), direction=d.pick("LEFT", "RIGHT"))


@recipe("Max Mean Min Sum")
def variadic(d):
    shape = d.shape()
    return case(*(d.x(*(d.narrowed(shape) if d.version >= 8 else shape)) for _ in range(d.int(1, 3))))


@recipe("PRelu")
def parametric_relu(d):
    shape = d.shape(2)
    x = d.x(*shape)
    if d.version >= 7:
        return case(x, d.x(*d.narrowed(shape)))
    slope = d.x(d.pick(1, shape[1]))
    return case(x, slope, equivalent=case(x, slope.reshape(-1, *[1] * (x.ndim - 2))))


@recipe("Clip")
def clip(d):
    low, high = (d.maybe(d.x() if d.version >= 11 else d.int(-4, 4) / 2) for _ in range(2))
    if d.version < 11 and None not in (low, high):
        low, high = sorted([low, high])
    return case(d.x(*d.shape(empty=True)), min=low, max=high)


@recipe("Where", varies=1)
def where(d):
    shape = d.shape(empty=True)
    return case(d.indices(d.narrowed(shape), 0, 1, bool), d.x(*d.narrowed(shape)), d.x(*d.narrowed(shape)))


@recipe("GeGLU SwiGLU")
def gated(d):
    shape = d.shape(1)
    if d.op_type == "GeGLU":
        return case(d.x(*shape), d.x(*shape), approximate=d.pick(None, "tanh"))
    alpha = d.factor()
    return case(d.x(*shape), d.x(*shape), alpha=alpha, expected=lambda a, b: a * expit((alpha or 1) * a) * b)


@recipe("Dropout")
def dropout(d):
    ratio = d.maybe(np.array(0.25, np.float32) if d.version >= 12 else 0.25)
    return case(d.x(*d.shape()), ratio=ratio, is_test=1, outputs=d.int(1, 2) if d.version >= 12 else 1)


@recipe("ArgMax ArgMin")
def arg_extreme(d):
    shape = d.shape(1)
    return case(d.tied(*shape), axis=d.maybe(d.axis(len(shape))), keepdims=d.flag(), select_last_index=d.flag())


@recipe(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
def reduction(d):
    shape = d.shape(0, 2 if d.op_type == "ReduceProd" else 4)
    x = d.positive(*shape) if d.op_type == "ReduceLogSum" else d.x(*shape)
    axes = d.maybe(d.axes(len(shape))) if shape else None
    return case(x, axes=axes, keepdims=d.flag(), noop_with_empty_axes=d.flag())


@recipe("CumSum CumProd")
def cumulative(d):
    shape = d.shape(1)
    return case(d.x(*shape), np.array(d.axis(len(shape))), exclusive=d.flag(), reverse=d.flag())


@recipe("LogCumSumExp")
def cumulative_log_sum_exp(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))

    def expected(x):
        return np.stack([logsumexp(x.take(range(end + 1), axis), axis) for end in range(shape[axis])], axis)

    return case(d.x(*shape), axis=axis, expected=expected)


@recipe("Hardmax LogSoftmax Softmax")
def softmax(d):
    shape = d.shape(2, empty=True)
    return case(d.x(*shape), axis=d.maybe(d.axis(len(shape))))


@recipe("TopK")
def top(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    count = d.int(1, shape[axis])
    return case(d.pick(d.x, d.tied)(*shape), k=count, K=[count], axis=axis, largest=d.flag(), outputs=2)


@recipe("MatMul")
def product(d):
    batch, inner = d.shape(0, 2), d.int(1, 9)
    left = d.pick([inner], [*d.narrowed(batch), d.int(1, 3), inner], [*batch, 2, inner])
    return case(d.x(*left), d.x(*d.pick([inner], [*d.narrowed(batch), inner, 3], [inner, 2])))


@recipe("Gemm")
def gemm(d):
    (rows, inner, columns), flips = d.ints(3, 1, 5), (d.flag(), d.flag())
    batch = d.shape(0, 2) if d.version >= 29 else []
    left = d.x(*batch, *([inner, rows] if flips[0] else [rows, inner]))
    right = d.x(*([columns, inner] if flips[1] else [inner, columns]))
    addend = d.x(*d.narrowed([rows, columns]))
    alpha, beta = (d.factor() if d.is_float else d.pick(None, 2.0) for _ in range(2))
    addend = d.maybe(addend) if d.version >= 11 else addend
    return case(left, right, addend, transA=flips[0], transB=flips[1], alpha=alpha, beta=beta, broadcast=1)


@recipe("GroupedMatMul")
def grouped_product(d):
    (rows, groups, inner, columns), flip = d.ints(4, 1, 4), d.flag()
    weights = d.x(groups, *([columns, inner] if flip else [inner, columns]))
    chosen = d.indices([rows, 2], 0, groups - 1)
    return case(d.x(rows, inner), weights, chosen, d.maybe(d.x(groups, columns)), transB=flip)


@recipe("Einsum")
def einsum(d):
    equation = d.pick("ij,jk->ik", "bij, bkj -> bik", "ii->i", "ji", "...ij,...j->...i", "i,i", "ij,kj,k->", "kj,ji")
    sizes = dict(zip("bijk.", d.ints(5, 1, 3), strict=True))
    terms = equation.replace(" ", "").replace("...", ".").partition("->")[0].split(",")
    return case(*(d.x(*(sizes[letter] for letter in term)) for term in terms), equation=equation)


@recipe("Det")
def determinant(d):
    return case(d.x(*d.shape(0, 2), *[d.int(1, 3)] * 2))


@recipe("Range")
def count(d):
    start, step = d.int(-5, 5), d.pick(1, 2, -3, 0.25 if d.is_float else 4)
    return case(*(d.typed(number) for number in (start, start + d.int(-9, 9), step)))


@recipe("DFT")
def fourier(d):
    shape, inverse = d.shape(2, 3), d.flag()
    onesided = None if inverse else d.flag()
    axis = d.maybe(d.pick(1, -2, len(shape) - 1))
    return case(
        d.x(*shape, 1 if onesided else d.int(1, 2)),
        dft_length=d.maybe(np.array(d.int(2, 6))),
        axis=np.array(axis) if axis and d.version >= 20 else axis,
        inverse=inverse,
        onesided=onesided,
    )


@recipe("STFT")
def short_time_fourier(d):
    length, window = d.int(2, 6), d.flag()
    return case(
        d.x(d.int(1, 2), d.int(6, 15), 1),
        np.array(d.int(1, 4)),
        d.x(length) if window else None,
        d.maybe(np.array(length)) if window else np.array(length),
        onesided=d.flag(),
    )


@recipe("BlackmanWindow HammingWindow HannWindow")
def window(d):
    return case(
        d.typed(d.int(2, 12)), periodic=d.flag(), output_datatype=d.pick(None, 11), alpha=d.factor(), beta=d.factor()
    )


@recipe("MelWeightMatrix", varies=3)
def mel_weights(d):
    sizes = (np.array(size) for size in (d.int(2, 8), d.pick(16, 32, 64), d.pick(8000, 16000)))
    return case(*sizes, d.typed(d.pick(0, 20, 128)), d.typed(d.pick(2048, 3584)), output_datatype=d.pick(None, 11))
