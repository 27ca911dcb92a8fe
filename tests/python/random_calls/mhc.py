"""Random calls of the hyper-connection operators."""

import ml_dtypes
import numpy as np
import torch

import formulas
import mhc_formulas
import tilewright as tw
from random_calls.draw import F32, F64, FLOATS, Case, Expected, einsum, summed

MODERATE = {"large": 4.0}  # exponentials magnify the rounding errors of larger values


def _streams(draw, most_streams, elements=2**13, **options):
    tokens, width = draw.extents(2, elements)
    n = draw.pick([4, draw.integer(1, most_streams)])
    return draw.floats((*draw.axes(tokens), n, width), draw.pick(FLOATS), **options)


def _post_inputs(draw, x, **options):
    *tokens, n, width = x.shape
    return {
        "x": x,
        "h_res": draw.floats((*tokens, n, n), F32, **options) if draw.chance(0.8) else None,
        "h_out": draw.floats((*tokens, width), x.dtype, **options),
        "h_post": draw.floats((*tokens, n), F32, **options),
    }


def _post(x, h_res, h_out, h_post):
    if h_res is not None:
        return summed(*formulas.mhc_post(x, h_res, h_out, h_post), x.dtype)
    # An infinity must not meet the zeros of an identity matrix.
    added, kept = (
        h_post.astype(float)[..., None] * h_out.astype(float)[..., None, :],
        x.astype(float),
    )
    return summed(added + kept, abs(added) + abs(kept), x.dtype)


def mhc_post(draw):
    inputs = _post_inputs(draw, _streams(draw, 11))
    x, h_res, h_out, h_post = inputs.values()

    def gradients(_, grad):
        wanted = {
            "x": einsum("...jd->...jd", x.dtype, grad),
            "h_out": einsum("...i,...id->...d", x.dtype, h_post, grad),
            "h_post": einsum("...d,...id->...i", F32, h_out, grad),
        }
        if h_res is not None:
            wanted["x"] = einsum("...ji,...id->...jd", x.dtype, h_res, grad)
            wanted["h_res"] = einsum("...jd,...id->...ji", F32, x, grad)
        return wanted

    given = [name for name, value in inputs.items() if value is not None]
    out = draw.out(x.shape, x.dtype, x)
    return Case(tw.mhc_post, inputs | {"out": out}, [_post(**inputs)], given, gradients)


def mhc_reduce(draw):
    x = _streams(draw, 11)
    h_pre = draw.floats(x.shape[:-1], F32)

    def gradients(_, grad):
        return {
            "x": einsum("...j,...d->...jd", x.dtype, h_pre, grad),
            "h_pre": einsum("...jd,...d->...j", F32, x, grad),
        }

    want = einsum("...j,...jd->...d", x.dtype, h_pre, x)
    inputs = {"x": x, "h_pre": h_pre}
    return Case(tw.mhc_reduce, inputs, [want], list(inputs), gradients, free=["x"])


def _near(tensor, dtype, error):
    """Within `error` of the largest finite element, or of 1."""
    value = tensor.detach().numpy()
    largest = abs(value[np.isfinite(value)]).max(initial=1)
    return Expected(value, dtype, error * largest, infinities_are_exact=False)


def _by_formula(function, formula, inputs, options, dtypes, errors=()):
    """`formula(got, *tensors)` is float64 PyTorch, whose autograd gives the gradients."""
    names = [name for name, value in inputs.items() if value is not None]
    exact = {name: torch.tensor(inputs[name].astype(F64), requires_grad=True) for name in names}

    def evaluate(got):
        return mhc_formulas.as_tuple(formula(got, *map(exact.get, inputs), **options))

    def results(got):
        return [
            _near(want, dtype, 5e-5) for want, dtype in zip(evaluate(got), dtypes, strict=False)
        ]

    def gradients(got, *grads):
        wide = [torch.tensor(grad.astype(F64)) for grad in grads]
        wanted = torch.autograd.grad(evaluate(got), list(exact.values()), wide)
        return {
            name: _near(want, inputs[name].dtype, dict(errors).get(name, 0) + 3e-4)
            for name, want in zip(names, wanted, strict=True)
        }

    wrong = [{name: -1} for name in options] + [{"iters": 0}, {"iters": 1001}, {"eps": np.nan}]
    free = ["logits", "x", "scale"]  # a head's scale has one element or three
    return Case(function, inputs | options, results, names, gradients, wrong, free)


def _options(draw, *names):
    return {"iters": draw.pick([1, 2, 3, 20])} | {name: draw.pick([1e-6, 0.01]) for name in names}


def _plain(name):
    return lambda _, *tensors, **options: getattr(mhc_formulas, name)(*tensors, **options)


def mhc_sinkhorn(draw):
    n = draw.pick([4, draw.integer(1, 8)])
    logits = draw.floats((*draw.axes(*draw.extents(1, 100)), n, n), draw.pick(FLOATS), **MODERATE)
    options = _options(draw, "eps")
    return _by_formula(tw.mhc_sinkhorn, _plain("mhc_sinkhorn"), {"logits": logits}, options, [F32])


def _connection(draw):
    x = _streams(draw, 8, 2**11, **MODERATE)
    n, width = x.shape[-2:]
    mixes, scales = (n, draw.pick([1, 3])) if draw.chance(0.2) else (n * (n + 2), 3)
    spread = max(n * width, 1) ** -0.5
    return x, {
        "weight": draw.floats((mixes, n * width), F32, lambda w: w * spread, **MODERATE),
        "scale": draw.floats((scales,), F32, **MODERATE),
        "bias": draw.floats((mixes,), F32, **MODERATE),
    }


def mhc_coefficients(draw):
    x, parameters = _connection(draw)
    inputs, options = {"x": x} | parameters, _options(draw, "eps", "norm_eps")
    return _by_formula(tw.mhc_coefficients, _plain("mhc_coefficients"), inputs, options, [F32] * 3)


def mhc_pre(draw):
    x, parameters = _connection(draw)
    inputs, options = {"x": x} | parameters, _options(draw, "eps", "norm_eps")
    return _by_formula(tw.mhc_pre, _plain("mhc_pre"), inputs, options, [x.dtype, F32, F32])


def mhc_post_pre(draw):
    def formula(got, *tensors, **options):
        new_x = mhc_formulas.mhc_post(*tensors[:4])
        stored = new_x.clone()
        stored.data = torch.tensor(got[0].astype(F64))  # the pre step reads it as it was rounded
        return new_x, *mhc_formulas.as_tuple(mhc_formulas.mhc_pre(stored, *tensors[4:], **options))

    x, parameters = _connection(draw)
    post, options = _post_inputs(draw, x, **MODERATE), _options(draw, "eps", "norm_eps")
    # The gradient of the new streams is rounded between the two steps, as in two calls.
    errors = dict.fromkeys(post, 4 * float(ml_dtypes.finfo(x.dtype).eps))
    dtypes = [x.dtype, x.dtype, F32, F32]
    return _by_formula(tw.mhc_post_pre, formula, post | parameters, options, dtypes, errors=errors)


OPERATORS = [mhc_post] * 3 + [mhc_reduce, mhc_sinkhorn, mhc_coefficients]
OPERATORS += [mhc_pre, mhc_post_pre] * 2
