"""Random calls of the expert block, and a bound on each result's error."""

import ml_dtypes
import numpy as np

import formulas
from random_calls.draw import F32, F64, FLOATS, INDICES, SUM_ERROR, Case, doubles, summed
from random_calls.mx import (
    ENGINE_EDGES,
    Packed,
    any_format,
    any_precision,
    free_parts,
    with_mx_tensors,
    wrong_parts,
)
from random_mx import length_for
from tilewright import _experts
from tilewright._mx import select_rows

MATRICES = ("gate", "up", "down")
ACTIVATIONS = [(1.0, np.inf, 0.0), (1.702, 1.5, 1.0), (1.0, 0.5, 0.0)]


class _Expert:
    """One expert on its rows `x`. Each `_size` bounds a value's error, in units of SUM_ERROR."""

    def __init__(self, x, matrices, biases, activation, rounding):
        (self.gate, self.up, self.down), (alpha, limit, offset) = matrices, activation
        gate, gate_size = formulas.matmul(x, self.gate, biases[0])
        up, up_size = formulas.matmul(x, self.up, biases[1])
        g, u = np.minimum(gate, limit), np.clip(up, -limit, limit) + offset
        sigmoid = 1 / (1 + np.exp(-alpha * g))
        hidden = g * sigmoid * u
        hidden_size = 2 * gate_size * abs(u) + abs(g) * (up_size + offset) + rounding * abs(hidden)
        self.is_finite = np.isfinite(hidden).all(-1)
        self.value = hidden @ self.down.T + biases[2]
        self.size = hidden_size @ abs(self.down).T + abs(biases[2])

        self._x, self._g, self._u = x, g, u
        self._hidden_bound = abs(hidden) + SUM_ERROR * hidden_size

        self.by_gate = np.where(gate > limit, 0, sigmoid * (1 + alpha * g * (1 - sigmoid)) * u)
        self.by_up = np.where(abs(up) > limit, 0, g * sigmoid)
        self.slope_size = 2 * ((1 + gate_size) * (1 + abs(u)) + up_size)
        self.is_at_limit = (abs(gate - limit) <= SUM_ERROR * gate_size) | (
            abs(abs(up) - limit) <= SUM_ERROR * up_size
        )

    def fast_size(self, first_format, down_format):
        """What precision="fast" adds to `size`. The gate's slope is always under 1.1."""
        x_moves = formulas.fast_moves(self._x, first_format)
        g_moves, u_moves = x_moves @ abs(self.gate).T, x_moves @ abs(self.up).T
        moves = 1.1 * g_moves * (abs(self._u) + u_moves) + abs(self._g) * u_moves
        moves += formulas.fast_moves(self._hidden_bound + moves, down_format)
        return moves @ abs(self.down).T / SUM_ERROR

    def back(self, grad):
        """The gradient of `x`, and its size."""
        back, back_size = formulas.matmul(grad, self.down.T)
        value = (back * self.by_gate) @ self.gate + (back * self.by_up) @ self.up
        size = (back_size * self.slope_size) @ (abs(self.gate) + abs(self.up))
        return value, np.where(self.is_at_limit.any(-1, keepdims=True), np.inf, size)


def _interleaved(gate_up, **arguments):
    """As gpt-oss stores them."""
    for first, name in enumerate(("gate", "up")):
        arguments[name] = select_rows(gate_up, np.s_[:, first::2])
    return _experts.mx_experts(**arguments)


def _matrices(draw, count, inner, width, first_format, down_format):
    """The function, its arguments for the matrices, and their values."""

    def packed(rows, k, format):
        return Packed(draw, (count, rows, k), format, max(k, 1) ** -0.5, tame=True)

    down = packed(width, inner, down_format)
    if draw.chance(0.4):
        both = packed(2 * inner, width, first_format)
        values = both.values()[:, ::2], both.values()[:, 1::2], down.values()
        return _interleaved, both.arguments("gate_up") | down.arguments("down"), values
    gate, up = (packed(inner, width, first_format) for _ in range(2))
    arguments = gate.arguments("gate") | up.arguments("up") | down.arguments("down")
    return _experts.mx_experts, arguments, (gate.values(), up.values(), down.values())


def mx_experts(draw):
    slots, count, first = draw.pick([0, *[1, 2, 4, 6] * 10]), draw.extent(8), draw.pick([0, 0, 3])
    total = first + count + draw.pick([0, 0, 2])
    tokens, inner, width = draw.extents(3, 2**15)
    formats, precision = (any_format(draw), any_format(draw)), any_precision(draw)
    width, inner = (
        length_for(min(width, 1100), formats[0]),
        length_for(min(inner, 1100), formats[1]),
    )
    is_at_edge = draw.chance(0.25)
    tokens = draw.pick(ENGINE_EDGES) if is_at_edge else tokens
    rows, dtype = draw.axes(min(tokens, 1100)), draw.pick([F32, *FLOATS])
    x = draw.floats((*rows, width), draw.pick(FLOATS), large=30)
    index = draw.integers((*rows, slots), draw.pick(INDICES), 0, total)
    if is_at_edge:  # each slot sends all the tokens to one expert
        index = np.broadcast_to(index[(slice(1),) * len(rows)], index.shape).copy()
    weight = draw.floats(index.shape, draw.pick(FLOATS), large=30)
    function, arguments, matrices = _matrices(draw, count, inner, width, *formats)
    biases = [
        draw.floats((count, n), draw.pick(FLOATS), large=30) if draw.chance(0.6) else None
        for n in (inner, inner, width)
    ]
    activation = draw.pick(ACTIVATIONS)

    flat = np.prod(rows, dtype=int)
    x_rows, weights = doubles(x.reshape(flat, width), weight.reshape(flat, slots))
    rounding = float(ml_dtypes.finfo(x.dtype).eps) / SUM_ERROR  # `hidden` may be rounded
    routes = []
    for e in range(count):
        token, slot = np.nonzero(index.reshape(flat, slots) == first + e)
        own = [m[e] for m in matrices], [0 if b is None else b[e].astype(F64) for b in biases]
        routes.append((token, slot, _Expert(x_rows[token], *own, activation, rounding)))

    def combined(parts, dtype):
        value, size = np.zeros((2, flat, width))
        for (token, slot, _), (part, part_size) in zip(routes, parts, strict=True):
            np.add.at(value, token, weights[token, slot, None] * part)
            np.add.at(size, token, abs(weights[token, slot, None]) * part_size)
        return summed(value.reshape(x.shape), size.reshape(x.shape), dtype, False)

    def gradients(_, grad):
        g = grad.astype(F64).reshape(flat, width)
        value, size = np.zeros((2, *weights.shape))
        for token, slot, expert in routes:
            value[token, slot] = (g[token] * expert.value).sum(-1)
            sizes = (abs(g[token]) * expert.size).sum(-1)
            size[token, slot] = np.where(expert.is_finite, sizes, np.inf)  # NaN times an empty sum
        if inner == 0 and biases[2] is None:  # so is a NaN in `grad` here
            size, value = np.where(np.isfinite(value), size, np.inf), np.zeros_like(value)
        return {
            "x": combined([expert.back(g[token]) for token, _, expert in routes], x.dtype),
            "weight": summed(
                value.reshape(index.shape), size.reshape(index.shape), weight.dtype, False
            ),
        }

    arguments |= {"x": x, "index": index, "weight": weight, "out_dtype": dtype.name}
    arguments |= {f"{name}_bias": bias for name, bias in zip(MATRICES, biases, strict=True)}
    arguments |= dict(zip(("alpha", "limit", "up_offset"), activation, strict=True))
    arguments |= {"first_expert": first, "total_experts": total, "precision": precision}
    wrong = [{"first_expert": -1}, {"total_experts": first + count - 1}, *wrong_parts(arguments)]
    if index.size > 0 and x.size > 0:  # or the index is not read
        wrong += [{"index": draw.with_one(index, value)} for value in (-1, total)]

    def size_of(expert):
        return expert.size + (expert.fast_size(*formats) if precision == "fast" else 0)

    want = combined([(expert.value, size_of(expert)) for *_, expert in routes], dtype)
    free = free_parts(arguments)
    return Case(
        with_mx_tensors(function), arguments, [want], ["x", "weight"], gradients, wrong, free
    )


OPERATORS = [mx_experts] * 4
