"""The steps of a hyper-connection that come before a sublayer, as PyTorch operators."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tilewright import _core, _types
from tilewright.torch._library import twin
from tilewright.torch._mhc import MhcPost
from tilewright.torch._operator import Context, Gradients, Operator, dense_like, with_twin
from tilewright.torch._records import Float32, Record

# ---- Sinkhorn and the reduction, by themselves


@with_twin
class MhcSinkhorn(Operator[Tensor], name="mhc_sinkhorn"):
    logits: Tensor
    iters: int
    eps: float

    def kernel(self) -> Tensor:
        return _core.mhc_sinkhorn(self.logits, self.iters, self.eps)

    def fake(self) -> Tensor:
        return dense_like(self.logits, torch.float32)

    def backward(self, grad: Tensor) -> Gradients:
        return {"logits": MhcSinkhornBackward(grad, self).call()}


class MhcSinkhornBackward(Operator[Tensor], name="mhc_sinkhorn_backward"):
    grad: Tensor
    inputs: MhcSinkhorn

    def kernel(self) -> Tensor:
        inputs = self.inputs
        return _core.mhc_sinkhorn_backward(self.grad, inputs.logits, inputs.iters, inputs.eps)

    def fake(self) -> Tensor:
        return dense_like(self.inputs.logits)


def _fake_h_in(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-2], x.shape[-1]))


@with_twin
class MhcReduce(Operator[Tensor], name="mhc_reduce"):
    x: Tensor
    h_pre: Float32

    def kernel(self) -> Tensor:
        return _core.mhc_reduce(self.x, self.h_pre)

    def fake(self) -> Tensor:
        return _fake_h_in(self.x)

    def backward(self, grad: Tensor) -> Gradients:
        x, h_pre = MhcReduceBackward(grad, self).call()
        return {"x": x, "h_pre": h_pre}


class MhcReduceBackward(Operator[tuple[Tensor, Tensor]], name="mhc_reduce_backward"):
    grad: Tensor
    inputs: MhcReduce

    def kernel(self) -> tuple[Tensor, Tensor]:
        return _core.mhc_reduce_backward(self.grad, self.inputs.x, self.inputs.h_pre)

    def fake(self) -> tuple[Tensor, Tensor]:
        return dense_like(self.inputs.x), dense_like(self.inputs.h_pre)


# ---- The operators that project the streams with a connection's weight. Each has a first result of
# its own, then h_post and h_res, which are None for a model's head, and last the projection, which
# only the backward pass reads.

_Results: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, Tensor]
_StreamsAndResults: TypeAlias = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor]


class Connection(NamedTuple):
    weight: Float32
    scale: Float32
    bias: Float32
    iters: int
    eps: float
    norm_eps: float


def _fake_results(first: Tensor, x: Tensor, connection: Connection) -> _Results:
    *tokens, n = x.shape[:-1]
    mixes = connection.weight.shape[0]

    def for_each_token(*shape: int) -> Tensor:
        return x.new_empty((*tokens, *shape), dtype=torch.float32)

    if mixes == n:
        return first, None, None, for_each_token(mixes + 1)
    return first, for_each_token(n), for_each_token(n, n), for_each_token(mixes + 1)


class _Incoming(NamedTuple):
    """The gradients of whichever results an operator has, and its caller has used."""

    grad_x: Tensor | None = None
    grad_h_in: Tensor | None = None
    grad_h_pre: Tensor | None = None
    grad_h_post: Tensor | None = None
    grad_h_res: Tensor | None = None


class _Projected(Record):
    """What the backward pass of all three operators reads."""

    x: Tensor
    projection: Tensor
    connection: Connection
    of_weight: bool
    """Whether the weight needs its gradient, which costs the most."""

    def gradients(self, incoming: _Incoming) -> dict[str, Tensor | None]:
        x, weight, scale, bias = MhcPreBackward(incoming, self).call()
        return {"x": x, "weight": weight, "scale": scale, "bias": bias}


def _projected(x: Tensor, projection: Tensor, connection: Connection) -> _Projected:
    return _Projected(x, projection, connection, connection.weight.requires_grad)


_PreGradients: TypeAlias = tuple[Tensor, Tensor | None, Tensor, Tensor]


class MhcPreBackward(Operator[_PreGradients], name="mhc_pre_backward"):
    incoming: _Incoming
    saved: _Projected

    def kernel(self) -> _PreGradients:
        saved = self.saved
        return _core.mhc_pre_backward(
            self.incoming, saved.x, saved.projection, saved.connection, saved.of_weight
        )

    def fake(self) -> _PreGradients:
        x, connection = self.saved.x, self.saved.connection
        weight = dense_like(connection.weight) if self.saved.of_weight else None
        return dense_like(x), weight, dense_like(connection.scale), dense_like(connection.bias)


class MhcCoefficients(Operator[_Results], name="mhc_coefficients"):
    x: Tensor
    connection: Connection

    def kernel(self) -> _Results:
        results: _Results = _core.mhc_coefficients(self.x, self.connection, True)
        return results

    def fake(self) -> _Results:
        h_pre = self.x.new_empty(self.x.shape[:-1], dtype=torch.float32)
        return _fake_results(h_pre, self.x, self.connection)

    def save(self, result: _Results) -> _Projected:
        *_, projection = result
        return _projected(self.x, projection, self.connection)

    @staticmethod
    def backward(
        saved: _Projected,
        h_pre: Tensor | None,
        h_post: Tensor | None,
        h_res: Tensor | None,
        _: object,
    ) -> Gradients:
        return saved.gradients(_Incoming(grad_h_pre=h_pre, grad_h_post=h_post, grad_h_res=h_res))


class MhcPre(Operator[_Results], name="mhc_pre"):
    x: Tensor
    connection: Connection

    def kernel(self) -> _Results:
        results: _Results = _core.mhc_pre(self.x, self.connection, True)
        return results

    def fake(self) -> _Results:
        return _fake_results(_fake_h_in(self.x), self.x, self.connection)

    def save(self, result: _Results) -> _Projected:
        *_, projection = result
        return _projected(self.x, projection, self.connection)

    @staticmethod
    def backward(
        saved: _Projected,
        h_in: Tensor | None,
        h_post: Tensor | None,
        h_res: Tensor | None,
        _: object,
    ) -> Gradients:
        return saved.gradients(_Incoming(grad_h_in=h_in, grad_h_post=h_post, grad_h_res=h_res))


class _PostThenPre(Record):
    post: MhcPost
    pre: _Projected


class MhcPostPre(Operator[_StreamsAndResults], name="mhc_post_pre"):
    post: MhcPost
    connection: Connection

    def kernel(self) -> _StreamsAndResults:
        post = self.post
        results: _StreamsAndResults = _core.mhc_post_pre(
            post.x, post.h_res, post.h_out, post.h_post, self.connection, True
        )
        return results

    def fake(self) -> _StreamsAndResults:
        streams = self.post.fake()
        return streams, *MhcPre(streams, self.connection).fake()

    def save(self, result: _StreamsAndResults) -> _PostThenPre:
        streams, *_, projection = result
        return _PostThenPre(self.post, _projected(streams, projection, self.connection))

    @staticmethod
    def backward(
        saved: _PostThenPre,
        streams: Tensor | None,
        h_in: Tensor | None,
        h_post: Tensor | None,
        h_res: Tensor | None,
        _: object,
    ) -> Gradients:
        incoming = _Incoming(grad_x=streams, grad_h_in=h_in, grad_h_post=h_post, grad_h_res=h_res)
        of_pre = saved.pre.gradients(incoming)
        of_streams = of_pre.pop("x")
        assert of_streams is not None
        return {**saved.post.backward(of_streams), **of_pre}


class PreWithStreams(torch.autograd.Function):
    """`MhcPre`, with its flat arguments, that first returns `x` itself for mhc_post to take.

    The gradient that mhc_post sends to `x` then arrives here, and the kernel adds it to its own as
    it goes. Autograd would spend another pass over both on that sum. The sum is a new tensor,
    because a hook may have kept the incoming one.
    """

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor,
        iters: int,
        eps: float,
        norm_eps: float,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        connection = Connection(weight, scale, bias, iters, eps, norm_eps)
        h_in, h_post, h_res, projection = MhcPre(x, connection).call()
        ctx.save_for_backward(x, projection, weight, scale, bias)
        ctx.iters, ctx.eps, ctx.norm_eps = iters, eps, norm_eps
        ctx.set_materialize_grads(False)
        return x.view_as(x), h_in, h_post, h_res

    @staticmethod
    def backward(
        ctx: Context,
        streams: Tensor | None,
        h_in: Tensor | None,
        h_post: Tensor | None,
        h_res: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        x, projection, weight, scale, bias = ctx.saved_tensors
        connection = Connection(weight, scale, bias, ctx.iters, ctx.eps, ctx.norm_eps)
        of_weight = ctx.needs_input_grad[MhcPre.layout.positions["weight"]]
        incoming = _Incoming(grad_x=streams, grad_h_in=h_in, grad_h_post=h_post, grad_h_res=h_res)
        gradients = _Projected(x, projection, connection, of_weight).gradients(incoming)
        return MhcPre.in_order(gradients, ctx.needs_input_grad)


def _for_users(results: tuple[Tensor | None, ...]) -> Tensor | tuple[Tensor, ...]:
    """Leaves out the projection and what a head lacks. A lone result is returned by itself."""
    kept = [result for result in results[:-1] if result is not None]
    return kept[0] if len(kept) == 1 else tuple(kept)


@twin
def mhc_coefficients(x: object, connection: _types.Connection, for_backward: bool) -> object:
    return _for_users(MhcCoefficients.convert("mhc_coefficients", x, connection).call())


@twin
def mhc_pre(x: object, connection: _types.Connection, for_backward: bool) -> object:
    return _for_users(MhcPre.convert("mhc_pre", x, connection).call())


@twin
def mhc_post_pre(
    x: object,
    h_res: object,
    h_out: object,
    h_post: object,
    connection: _types.Connection,
    for_backward: bool,
) -> object:
    post = x, h_res, h_out, h_post
    return _for_users(MhcPostPre.convert("mhc_post_pre", post, connection).call())
