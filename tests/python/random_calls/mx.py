"""Random calls of the MX conversions and products, in every format."""

import ml_dtypes
import numpy as np

import formulas
import tilewright as tw
from random_calls.draw import F32, F64, FLOATS, INDICES, Case, Expected, summed
from random_mx import FORMATS, broadcasting_shape, length_for

BYTE = np.dtype(np.uint8)
FOUR_BIT_FORMATS = ["e2m1", "nvfp4"]
PARTS = ("data", "scale", "format", "k", "tensor_scale")

# On both sides of each number of rows at which a product changes its engine.
ENGINE_EDGES = [edge + step for edge in (4, 16, 20, 32) for step in (-1, 0, 1)]


def any_format(draw):
    """The 4-bit formats have the most kernels."""
    return draw.pick([*FORMATS, *FOUR_BIT_FORMATS])


def any_precision(draw):
    return draw.pick(["exact", "exact", "fast"])


class Packed:
    """A random MX tensor. Its values are near `size`, except for special ones.

    If it is `tame`, a special scale is NaN, and never so large that sums overflow.
    """

    def __init__(self, draw, shape, format, size=1.0, tame=False):
        *rows, self.k = shape
        self.format, self.tensor_scale = format, None
        has_nibbles = format in FOUR_BIT_FORMATS
        are_far_apart = draw.chance(0.3)

        def codes(shape):
            codes = draw.numpy.integers(0, 256, shape, BYTE)
            if has_nibbles:
                return codes
            specials = [0x7F, 0xFF] if format == "e4m3" else [0x7C, 0xFC, 0x7D, 0xFF]
            codes[codes & specials[0] == specials[0]] ^= 0x40
            return draw.sprinkled(codes, specials)

        if format == "nvfp4":
            block, own_scale_dtype = 16, ml_dtypes.float8_e4m3fn
            bounds = (0 if are_far_apart else 0x60), 0x7F
            extremes = [0x7F, 0xFF] if tame else [0, 1, 0x7E, 0x7F, 0xB8, 0xFF]
            self.tensor_scale = self._draw_tensor_scale(draw, rows, size / 512)
        else:
            block, own_scale_dtype = 32, ml_dtypes.float8_e8m0fnu
            middle = 127 + round(np.log2(size)) - {"e2m1": 1, "e4m3": 6, "e5m2": 12}[format]
            bounds = middle - (24 if are_far_apart else 2), middle + 2
            extremes = [255] if tame else [0, 1, 254, 255]

        def scales(shape):
            return draw.sprinkled(draw.numpy.integers(*bounds, shape, BYTE), extremes)

        blocks = -(-self.k // block) + draw.pick([0, 0, 0, 1])
        self.data = draw.broadcast((*rows, (self.k + 1) // 2 if has_nibbles else self.k), codes)
        self.scale = draw.broadcast((*rows, blocks), scales)
        self._dtypes = [BYTE, BYTE]
        if draw.chance(0.2):
            own = np.int8 if has_nibbles else formulas.ELEMENTS[format]
            self._dtypes = [own, draw.pick([np.int8, own_scale_dtype])]

    @staticmethod
    def _draw_tensor_scale(draw, rows, size):
        """A Python number, or an array of any shape that broadcasts to `rows`."""

        def factors(shape):
            values = np.asarray(size * 2 ** draw.numpy.uniform(-2, 1, shape), F32)
            return draw.sprinkled(values, [0, -size, np.nan, 1e-30])

        if draw.chance(0.15):
            return float(factors(()))
        return draw.broadcast(broadcasting_shape(draw.numpy, rows), factors)

    def values(self):
        """As float32 holds them."""
        if self.format == "nvfp4":
            exact = formulas.nvfp4_dequantize(self.data, self.scale, self.tensor_scale)
        else:
            exact = formulas.mx_dequantize(self.data, self.scale, self.format, self.k)
        return exact.astype(F32).astype(F64)

    def arguments(self, name):
        tensors = (t.view(d) for t, d in zip((self.data, self.scale), self._dtypes, strict=True))
        values = *tensors, self.format, self.k, self.tensor_scale
        return {f"{name}.{part}": value for part, value in zip(PARTS, values, strict=True)}


def with_mx_tensors(function):
    """Arguments such as "b.data" and "b.scale" become the MXTensor `b`."""

    def call(**arguments):
        for name in [key.removesuffix(".data") for key in arguments if key.endswith(".data")]:
            data, scale, format, k, factors = (arguments.pop(f"{name}.{part}") for part in PARTS)
            arguments[name] = tw.MXTensor(data, scale, format, k=k, tensor_scale=factors)
        return function(**arguments)

    return call


def wrong_parts(arguments):
    """For each MX tensor among the arguments, the changes that its format forbids."""
    wrong = []
    for name in [key.removesuffix("data") for key in arguments if key.endswith(".data")]:
        data, factors = arguments[f"{name}data"], f"{name}tensor_scale"
        if arguments[f"{name}format"] != "nvfp4":
            wrong.append({factors: np.ones((), F32)})
            continue
        *rows, width = data.shape
        misshapen = [[1] * data.ndim] + ([[rows[-1] + 2]] if rows else [])
        wrong += [{factors: None}, *({factors: np.ones(shape, F32)} for shape in misshapen)]
        if width > 0:
            wrong.append({f"{name}data": data[..., :-4], f"{name}k": 2 * width - 8})
    return wrong


def free_parts(arguments):
    """Those that may have more than one shape."""
    return [name for name in arguments if name.endswith((".scale", ".tensor_scale"))]


def mx_quantize(draw):
    def call(x, format, scale_rounding):
        t = tw.mx_quantize(x, format, scale_rounding=scale_rounding)
        return tuple(part for part in (t.data, t.scale, t.tensor_scale) if part is not None)

    (rows, k), format = draw.extents(2), any_format(draw)
    k = length_for(k, format)
    shape, dtype = (*draw.axes(rows), k), draw.pick(FLOATS)
    size = 2.0 ** draw.pick([0, 0, -20, 12, -135, 120])
    x = (
        draw.bits(shape, dtype)
        if draw.chance(0.3)
        else draw.floats(shape, dtype, lambda v: v * size)
    )
    is_nvfp4 = format == "nvfp4"
    rounding = "floor" if is_nvfp4 else draw.pick(["floor", "ceil", "rceil", "even"])
    block, nan_scale = (16, 0x7F) if is_nvfp4 else (32, 255)

    padded = np.pad(x.astype(F64), [(0, 0)] * (x.ndim - 1) + [(0, -k % block)])
    is_bad = ~np.isfinite(padded.reshape(*shape[:-1], -(-k // block), block)).all(-1)
    finite = np.where(np.repeat(is_bad, block, -1), 0, padded)[..., :k].astype(dtype)
    data, scale, *factors = (
        formulas.nvfp4_quantize(finite)
        if is_nvfp4
        else formulas.mx_quantize(finite, format, rounding)
    )
    wanted = [Expected(data, BYTE), Expected(np.where(is_bad, nan_scale, scale), BYTE)]
    wanted += [Expected(values, F32) for values in factors]
    arguments = {"x": x, "format": format, "scale_rounding": rounding}
    wrong = [{"scale_rounding": "even"}, {"x": np.ones(k + 8, dtype)}] if is_nvfp4 else []
    return Case(call, arguments, wanted, wrong=wrong, free=["x"])


def mx_dequantize(draw):
    (rows, k), format = draw.extents(2), any_format(draw)
    t, dtype = Packed(draw, (*draw.axes(rows), length_for(k, format)), format), draw.pick(FLOATS)
    if draw.chance(0.5):
        t.data, t.scale = draw.bits(t.data.shape, BYTE), draw.bits(t.scale.shape, BYTE)
    arguments = t.arguments("t") | {"dtype": dtype.name}
    want = Expected(t.values(), dtype)
    wrong, free = wrong_parts(arguments), free_parts(arguments)
    return Case(with_mx_tensors(tw.mx_dequantize), arguments, [want], wrong=wrong, free=free)


def product(a, b, bias, dtype):
    """Of float64 matrices, a @ b.T + bias. Values that are subnormal in float32 may count as 0."""
    value, magnitude = formulas.matmul(a, b, bias)
    want = summed(value, np.where(magnitude < 2.0**127, magnitude, np.inf), dtype, False)
    for one, other, order in [(a, b, np.asarray), (b, a, np.transpose)]:
        if (is_tiny := (one != 0) & (abs(one) < 2.0**-126)).any():
            want.error += order(np.where(is_tiny, abs(one), 0) @ abs(other).T)
    return want


def fast_product(a, b, bias, format):
    """The same for 4-bit weights with precision="fast", which may move the activations.

    It need not form the weights' values, so one that overflows float32 may not act as an Inf.
    """
    overflows = np.isinf(b)
    b = np.where(overflows, 1, b)
    want = product(a, b, bias, F32)
    want.error += formulas.fast_moves(a, format) @ abs(b).T
    want.error[:, overflows.any(-1)] = np.inf
    return want


def _sizes(draw):
    """M, N and K, with no matrix of many more than 2^16 elements."""
    while True:
        m, n, k = draw.extents(3, 2**19)
        m = draw.pick(ENGINE_EDGES) if draw.chance(0.3) else m
        if max(m * n, n * k, m * k) <= 2**16 or draw.chance(0.02):
            return m, n, k


def _weights(draw, *shape):
    format = any_format(draw)
    return Packed(draw, (*shape[:-1], length_for(shape[-1], format)), format)


def _activations(draw, shape):
    """Their arguments and values, and their dtype if they have a gradient."""
    format = any_format(draw)
    if draw.chance(0.45) and length_for(shape[-1], format) == shape[-1]:
        a = Packed(draw, shape, format)
        return a.arguments("a"), a.values(), None
    a = draw.floats(shape, draw.pick(FLOATS))
    return {"a": a}, a.astype(F64), a.dtype


def _product_case(draw, function, rows, b, groups, **more):
    """`groups` has the rows that meet each matrix of `b`, and what selects that matrix."""
    weights, precision = b.values(), any_precision(draw)
    *matrices, n, k = weights.shape
    m, dtype = np.prod(rows, dtype=int), draw.pick([F32, *FLOATS])
    arguments, a, a_dtype = _activations(draw, (*rows, k))
    bias = draw.floats((*matrices, n), draw.pick(FLOATS)) if draw.chance(0.5) else None

    def forward(group, e):
        operands = a.reshape(m, k)[group], weights[e], 0 if bias is None else bias[e]
        if precision == "fast" and b.format in FOUR_BIT_FORMATS:
            return fast_product(*operands, b.format)
        return product(*operands, F32)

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

    parts = [(group, forward(group, e)) for group, e in groups]
    arguments |= b.arguments("b") | more | {"bias": bias, "precision": precision}
    out = draw.out((*rows, n), dtype)
    arguments |= {"out": out, "out_dtype": dtype.name if out is None else None}
    return Case(
        with_mx_tensors(function),
        arguments,
        [by_group((*rows, n), dtype, parts)],
        ["a"] * (a_dtype is not None) + ["bias"] * (bias is not None),
        gradients,
        wrong_parts(arguments),
        ["a", *free_parts(arguments)],
    )


def mx_matmul(draw):
    m, n, k = _sizes(draw)
    b = _weights(draw, n, k)
    return _product_case(draw, tw.mx_matmul, draw.axes(m), b, [(slice(None), ...)])


def mx_grouped_matmul(draw):
    m, n, k = _sizes(draw)
    count = draw.extent(max(1, min(40, 2**17 // max(n * k, 1)))) - draw.chance(0.02)
    offsets = np.sort(draw.numpy.integers(0, m + 1, count + 1, draw.pick(INDICES)))
    if draw.chance(0.7):
        offsets[0], offsets[-1] = 0, m
    if draw.chance(0.3) and count * max(n, k) <= 2**12:
        offsets[:] = np.cumsum([0, *(draw.pick([0, *ENGINE_EDGES]) for _ in range(count))])
        m = int(offsets[-1])
    groups = [(slice(*offsets[e : e + 2]), e) for e in range(count)]
    b = _weights(draw, count, n, k)
    case = _product_case(draw, tw.mx_grouped_matmul, (m,), b, groups, offsets=offsets)
    if m * n > 0:  # or nothing depends on the offsets, and they are not read
        case.wrong += [{"offsets": draw.with_one(offsets, value)} for value in (-1, m + 1)]
    return case


OPERATORS = [mx_quantize, mx_dequantize] * 2 + [mx_matmul] * 5 + [mx_grouped_matmul] * 3
