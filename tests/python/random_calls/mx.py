import ml_dtypes
import numpy as np

import formulas
import tilewright as tw
from random_calls.draw import F32, F64, FLOATS, INDICES, Case, Expected, summed

FORMATS = list(formulas.ELEMENTS)
BYTE = np.dtype(np.uint8)
PARTS = ("data", "scale", "format", "k")


class Packed:
    """A random MX tensor. Its values are near `size`, except for special ones."""

    def __init__(self, draw, shape, format=None, size=1.0, extreme_scales=(0, 1, 254, 255)):
        *rows, self.k = shape
        self.format = format = format or draw.pick([*FORMATS, "e2m1"])
        width = (self.k + 1) // 2 if format == "e2m1" else self.k
        middle = 127 + round(np.log2(size)) - {"e2m1": 1, "e4m3": 6, "e5m2": 12}[format]

        def codes(shape):
            codes = draw.numpy.integers(0, 256, shape, BYTE)
            if format == "e2m1":
                return codes
            specials = [0x7F, 0xFF] if format == "e4m3" else [0x7C, 0xFC, 0x7D, 0xFF]
            codes[codes & specials[0] == specials[0]] ^= 0x40
            return draw.sprinkled(codes, specials)

        def scales(shape):
            scales = draw.numpy.integers(middle - 2, middle + 2, shape, BYTE)
            return draw.sprinkled(scales, extreme_scales)

        self.data = draw.broadcast((*rows, width), codes)
        self.scale = draw.broadcast((*rows, -(-self.k // 32) + draw.pick([0, 0, 0, 1])), scales)
        self._dtypes = [BYTE, BYTE]
        if draw.chance(0.2):
            own = np.int8 if format == "e2m1" else formulas.ELEMENTS[format]
            self._dtypes = [own, draw.pick([np.int8, ml_dtypes.float8_e8m0fnu])]

    def values(self):
        """As float32 holds them."""
        exact = formulas.mx_dequantize(self.data, self.scale, self.format, self.k)
        return exact.astype(F32).astype(F64)

    def arguments(self, name):
        tensors = (t.view(d) for t, d in zip((self.data, self.scale), self._dtypes, strict=True))
        values = *tensors, self.format, self.k
        return {f"{name}.{part}": value for part, value in zip(PARTS, values, strict=True)}


def with_mx_tensors(function):
    """Arguments such as "b.data" and "b.scale" become the MXTensor `b`."""

    def call(**arguments):
        for name in [key.removesuffix(".data") for key in arguments if key.endswith(".data")]:
            data, scale, format, k = (arguments.pop(f"{name}.{part}") for part in PARTS)
            arguments[name] = tw.MXTensor(data, scale, format, k=k)
        return function(**arguments)

    return call


def mx_quantize(draw):
    def call(x, format, scale_rounding):
        t = tw.mx_quantize(x, format, scale_rounding=scale_rounding)
        return t.data, t.scale

    rows, k = draw.extents(2)
    shape, dtype, format = (*draw.axes(rows), k), draw.pick(FLOATS), draw.pick(FORMATS)
    size = 2.0 ** draw.pick([0, 0, -20, 12, -135, 120])
    x = (
        draw.bits(shape, dtype)
        if draw.chance(0.3)
        else draw.floats(shape, dtype, lambda v: v * size)
    )
    rounding = draw.pick(["floor", "ceil", "rceil", "even"])

    padded = np.pad(x.astype(F64), [(0, 0)] * (x.ndim - 1) + [(0, -k % 32)])
    is_bad = ~np.isfinite(padded.reshape(*shape[:-1], -(-k // 32), 32)).all(-1)
    finite = np.where(np.repeat(is_bad, 32, -1), 0, padded)[..., :k]
    data, scale = formulas.mx_quantize(finite, format, rounding)
    wanted = [Expected(data, BYTE), Expected(np.where(is_bad, 255, scale), BYTE)]
    arguments = {"x": x, "format": format, "scale_rounding": rounding}
    return Case(call, arguments, wanted, free=["x"])


def mx_dequantize(draw):
    rows, k = draw.extents(2)
    t, dtype = Packed(draw, (*draw.axes(rows), k)), draw.pick(FLOATS)
    if draw.chance(0.5):
        t.data, t.scale = draw.bits(t.data.shape, BYTE), draw.bits(t.scale.shape, BYTE)
    arguments = t.arguments("t") | {"dtype": dtype.name}
    want = Expected(t.values(), dtype)
    return Case(with_mx_tensors(tw.mx_dequantize), arguments, [want], free=["t.scale"])


def product(a, b, bias, dtype):
    """Of float64 matrices, a @ b.T + bias. Values that are subnormal in float32 may count as 0."""
    value, magnitude = formulas.matmul(a, b, bias)
    want = summed(value, np.where(magnitude < 2.0**127, magnitude, np.inf), dtype, False)
    for one, other, order in [(a, b, np.asarray), (b, a, np.transpose)]:
        if (is_tiny := (one != 0) & (abs(one) < 2.0**-126)).any():
            want.error += order(np.where(is_tiny, abs(one), 0) @ abs(other).T)
    return want


def _sizes(draw):
    """M, N and K, with no matrix of many more than 2^16 elements."""
    while True:
        m, n, k = draw.extents(3, 2**19)
        if max(m * n, n * k, m * k) <= 2**16 or draw.chance(0.02):
            return m, n, k


def _activations(draw, shape):
    """Their arguments and values, and their dtype if they have a gradient."""
    if draw.chance(0.4):
        a = Packed(draw, shape)
        return a.arguments("a"), a.values(), None
    a = draw.floats(shape, draw.pick(FLOATS))
    return {"a": a}, a.astype(F64), a.dtype


def _product_case(draw, function, rows, b, groups, **more):
    """`groups` has the rows that meet each matrix of `b`, and what selects that matrix."""
    weights = b.values()
    *matrices, n, k = weights.shape
    m, dtype = np.prod(rows, dtype=int), draw.pick([F32, *FLOATS])
    arguments, a, a_dtype = _activations(draw, (*rows, k))
    bias = draw.floats((*matrices, n), draw.pick(FLOATS)) if draw.chance(0.5) else None

    def by_group(shape, dtype, parts):
        """`parts` has the products for some rows of a matrix that is otherwise zero."""
        value, error = np.zeros((2, m, shape[-1]))
        for group, part in parts:
            value[group], error[group] = part.value, part.error
        return Expected(value.reshape(shape), dtype, error.reshape(shape), False)

    def gradients(_, grad):
        g = grad.astype(F64).reshape(m, n)
        parts = [(group, product(g[group], weights[e].T, 0, F32)) for group, e in groups]
        wanted = {"a": by_group(a.shape, a_dtype, parts)}
        if bias is not None:
            sums = ([terms[group].sum(0) for group, _ in groups] for terms in (g, abs(g)))
            wanted["bias"] = summed(*(np.reshape(s, bias.shape) for s in sums), bias.dtype)
        return wanted

    parts = [
        (group, product(a.reshape(m, k)[group], weights[e], 0 if bias is None else bias[e], F32))
        for group, e in groups
    ]
    arguments |= b.arguments("b") | more | {"bias": bias, "precision": "exact"}
    out = draw.out((*rows, n), dtype)
    arguments |= {"out": out, "out_dtype": dtype.name if out is None else None}
    return Case(
        with_mx_tensors(function),
        arguments,
        [by_group((*rows, n), dtype, parts)],
        ["a"] * (a_dtype is not None) + ["bias"] * (bias is not None),
        gradients,
        free=["a", "a.scale", "b.scale"],
    )


def mx_matmul(draw):
    m, n, k = _sizes(draw)
    b = Packed(draw, (n, k))
    return _product_case(draw, tw.mx_matmul, draw.axes(m), b, [(slice(None), ...)])


def mx_grouped_matmul(draw):
    m, n, k = _sizes(draw)
    count = draw.extent(max(1, min(40, 2**17 // max(n * k, 1)))) - draw.chance(0.02)
    offsets = np.sort(draw.numpy.integers(0, m + 1, count + 1, draw.pick(INDICES)))
    if draw.chance(0.7):
        offsets[0], offsets[-1] = 0, m
    groups = [(slice(*offsets[e : e + 2]), e) for e in range(count)]
    b = Packed(draw, (count, n, k))
    case = _product_case(draw, tw.mx_grouped_matmul, (m,), b, groups, offsets=offsets)
    if m * n > 0:  # or nothing depends on the offsets, and they are not read
        case.wrong = [{"offsets": draw.with_one(offsets, value)} for value in (-1, m + 1)]
    return case


OPERATORS = [mx_quantize, mx_dequantize] * 2 + [mx_matmul] * 5 + [mx_grouped_matmul] * 3
