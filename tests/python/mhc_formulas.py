"""The hyper-connection in plain PyTorch, in the dtype of its inputs, with the public signatures."""

import torch


def mhc_sinkhorn(logits, iters=20, eps=1e-6):
    matrix = logits.softmax(-1) + eps
    matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    for _ in range(iters - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return matrix


def mhc_reduce(x, h_pre):
    return (h_pre[..., None] * x).sum(-2).to(x.dtype)


def mhc_post(x, h_res, h_out, h_post):
    mixed = x if h_res is None else h_res.to(x.dtype).mT @ x
    return h_post.to(x.dtype)[..., None] * h_out[..., None, :] + mixed


def mhc_coefficients(x, weight, scale, bias, iters=20, eps=1e-6, norm_eps=1e-6):
    n, flat = x.shape[-2], x.flatten(-2).to(weight.dtype)
    m = (flat * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_eps)) @ weight.T
    h_pre = torch.sigmoid(scale[0] * m[..., :n] + bias[..., :n]) + eps
    if len(weight) == n:
        return h_pre
    h_post = 2 * torch.sigmoid(scale[1] * m[..., n : 2 * n] + bias[..., n : 2 * n])
    logits = scale[2] * m[..., 2 * n :] + bias[..., 2 * n :]
    return h_pre, h_post, mhc_sinkhorn(logits.unflatten(-1, (n, n)), iters, eps)


def mhc_pre(x, *parameters, **options):
    h_pre, *rest = as_tuple(mhc_coefficients(x, *parameters, **options))
    return (mhc_reduce(x, h_pre), *rest) if rest else mhc_reduce(x, h_pre)


def mhc_post_pre(x, h_res, h_out, h_post, *parameters, **options):
    x = mhc_post(x, h_res, h_out, h_post)
    return x, *as_tuple(mhc_pre(x, *parameters, **options))


def hyper_connection(module, x, *args, **kwargs):
    options = module.iters, module.eps, module.norm_eps
    h_pre, h_post, h_res = mhc_coefficients(x, module.weight, module.scale, module.bias, *options)
    return mhc_post(x, h_res, module.sublayer(mhc_reduce(x, h_pre), *args, **kwargs), h_post)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_near(got, want, error=2e-5, least_size=1):
    """Within `error` of the largest element, or of `least_size`, beyond its dtype's rounding."""
    assert got.shape == want.shape
    size = max(least_size, float(want.detach().abs().max()) if want.numel() else 0)
    got, places = got.detach().cpu(), torch.finfo(got.dtype).eps
    torch.testing.assert_close(
        got.double(), want.detach().cpu().double(), atol=error * size, rtol=places
    )
