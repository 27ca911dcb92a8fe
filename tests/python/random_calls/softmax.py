"""Random calls of softmax_grad_front and softmax_grad."""

import numpy as np

import formulas
import tilewright as tw
from random_calls.draw import F32, FLOATS, Case, doubles, summed


def _inputs(draw):
    outer, length, inner = draw.extents(3) if draw.chance(0.4) else (*draw.extents(2, 2**15), 1)
    before = draw.axes(outer)
    shape, dtype = (*before, length, *draw.axes(inner)), draw.pick(FLOATS)
    return draw.floats(shape, dtype), draw.floats(shape, dtype), draw.dim(len(before), len(shape))


def _case(function, dy, y, dim, out, want, gradients):
    wrong = [{"dim": dy.ndim}, {"dim": -dy.ndim - 1}]
    arguments = {"dy": dy, "y": y, "dim": dim, "out": out}
    return Case(function, arguments, [want], ("dy", "y"), gradients, wrong)


def softmax_grad_front(draw):
    dy, y, dim = _inputs(draw)
    want = summed(*formulas.softmax_grad_front(dy, y, dim), F32)

    def gradients(_, grad):
        to_dy, to_y = (np.expand_dims(grad, dim) * other for other in doubles(y, dy))
        return {"dy": summed(to_dy, abs(to_dy), y.dtype), "y": summed(to_y, abs(to_y), y.dtype)}

    out = draw.out(want.value.shape, F32)
    return _case(tw.softmax_grad_front, dy, y, dim, out, want, gradients)


def softmax_grad(draw):
    dy, y, dim = _inputs(draw)

    def gradients(_, grad):
        z, z_size = (np.expand_dims(sums, dim) for sums in formulas.softmax_grad_front(dy, y, dim))
        s, s_size = (
            np.expand_dims(sums, dim) for sums in formulas.softmax_grad_front(grad, y, dim)
        )
        g, d = doubles(grad, dy)
        size = abs(g) * (abs(d) + z_size) + abs(d) * s_size
        return {
            "dy": summed(*formulas.softmax_grad(grad, y, dim), y.dtype),
            "y": summed(g * (d - z) - d * s, size, y.dtype),
        }

    want = summed(*formulas.softmax_grad(dy, y, dim), y.dtype)
    return _case(tw.softmax_grad, dy, y, dim, draw.out(y.shape, y.dtype, dy), want, gradients)


OPERATORS = [softmax_grad_front, softmax_grad] * 3
