"""HyperConnection, the module that wraps a sublayer in the mHC functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tilewright._mhc import mhc_post, mhc_pre
from tilewright.torch._library import refuse_func_grad
from tilewright.torch._mhc_pre import PreWithStreams


def add_to_streams(
    x: torch.Tensor, h_res: torch.Tensor, h_out: torch.Tensor, h_post: torch.Tensor
) -> torch.Tensor:
    """mhc_post, with the dtype that `x + h_out` would have."""
    if h_out.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, h_out.dtype)
        x, h_out = x.to(dtype), h_out.to(dtype)
    return mhc_post(x, h_res, h_out, h_post)


class HyperConnection(nn.Module):
    """A manifold-constrained hyper-connection, which takes the place of `x + sublayer(x)`.

        h_in, h_post, h_res = mhc_pre(x, weight, scale, bias)
        return mhc_post(x, h_res, sublayer(h_in, *args, **kwargs), h_post)

    `x` is [..., streams, width]: see `expand` and `collapse`. If the sublayer returns a tuple, so
    does this, with the new streams in its first place.

    Args:
        sublayer: From [..., width] to [..., width], with its own norm.
        streams: From 1 to 8.
        iters, eps, norm_eps: As for `mhc_pre`.
        device: Where to make the parameters `weight`, `scale` and `bias`.
    """

    def __init__(
        self,
        sublayer: Callable[..., object],
        width: int,
        streams: int = 4,
        *,
        iters: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not callable(sublayer):
            kind = type(sublayer).__name__
            raise TypeError(f"HyperConnection: sublayer must be a module or a function, got {kind}")
        if not 1 <= streams <= 8:
            raise ValueError(f"HyperConnection: streams must be in [1, 8], got {streams}")
        if width < 1:
            raise ValueError(f"HyperConnection: width must be at least 1, got {width}")
        self.sublayer, self.width, self.streams = sublayer, width, streams
        self.iters, self.eps, self.norm_eps = iters, eps, norm_eps
        mixes = streams * (streams + 2)
        self.weight = nn.Parameter(torch.empty(mixes, streams * width, device=device))
        self.scale = nn.Parameter(torch.empty(3, device=device))
        self.bias = nn.Parameter(torch.empty(mixes, device=device))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts near a plain residual: each stream gains sublayer(the streams' mean)."""
        n = self.streams
        self.weight.normal_(std=(n * self.width) ** -0.5)  # Zeros would keep the streams equal.
        self.scale.fill_(0.01)
        self.bias.zero_()
        self.bias[:n].fill_(1 / n).logit_(eps=0.01)
        self.bias[2 * n :: n + 1] = 4  # This is the diagonal of h_res.

    @staticmethod
    def expand(x: torch.Tensor, streams: int) -> torch.Tensor:
        """From [..., width] to that many equal streams, as a view."""
        return x.unsqueeze(-2).expand(*x.shape[:-1], streams, -1)

    @staticmethod
    def collapse(x: torch.Tensor) -> torch.Tensor:
        """From [..., streams, width] to the streams' mean."""
        return x.mean(-2)

    def forward(self, x: torch.Tensor, *args: object, **kwargs: object) -> Any:
        if x.shape[-2:] != (self.streams, self.width):
            raise ValueError(
                f"HyperConnection: x must have shape [..., {self.streams}, {self.width}], "
                f"got {list(x.shape)}; HyperConnection.expand makes the streams"
            )
        parameters = self.weight.float(), self.scale.float(), self.bias.float()
        if x.requires_grad and torch.is_grad_enabled():
            refuse_func_grad("HyperConnection", x)
            x, h_in, h_post, h_res = PreWithStreams.apply(
                x, *parameters, self.iters, self.eps, self.norm_eps
            )
        else:
            h_in, h_post, h_res = mhc_pre(
                x, *parameters, iters=self.iters, eps=self.eps, norm_eps=self.norm_eps
            )
        result = self.sublayer(h_in, *args, **kwargs)
        h_out = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(h_out, torch.Tensor):
            raise TypeError(
                "HyperConnection: the sublayer must return a tensor, or a tuple that starts with "
                f"one, got {type(h_out).__name__}"
            )
        if h_out.shape != h_in.shape:
            raise ValueError(
                f"HyperConnection: the sublayer must keep its input's shape {list(h_in.shape)}, "
                f"got {list(h_out.shape)}"
            )
        x = add_to_streams(x, h_res, h_out, h_post)
        return (x, *result[1:]) if isinstance(result, tuple) else x

    def extra_repr(self) -> str:
        return f"width={self.width}, streams={self.streams}, iters={self.iters}"
