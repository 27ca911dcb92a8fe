"""mhc_post, the step of a hyper-connection that follows a sublayer, as a PyTorch operator."""

from typing import TypeAlias

from torch import Tensor

from tilewright import _core
from tilewright.torch._operator import Gradients, Operator, dense_like, with_twin
from tilewright.torch._records import Float32, Widest


@with_twin
class MhcPost(Operator[Tensor], name="mhc_post"):
    x: Widest
    h_res: Float32 | None
    h_out: Widest
    h_post: Float32

    in_place = "x"

    def kernel(self) -> Tensor:
        return _core.mhc_post(self.x, self.h_res, self.h_out, self.h_post, None)

    def fake(self) -> Tensor:
        return dense_like(self.x)

    def backward(self, grad: Tensor) -> Gradients:
        x, h_res, h_out, h_post = MhcPostBackward(grad, self).call()
        return {"x": x, "h_res": h_res, "h_out": h_out, "h_post": h_post}


_PostGradients: TypeAlias = tuple[Tensor, Tensor | None, Tensor, Tensor]


class MhcPostBackward(Operator[_PostGradients], name="mhc_post_backward"):
    grad: Tensor
    inputs: MhcPost

    def kernel(self) -> _PostGradients:
        post = self.inputs
        return _core.mhc_post_backward(self.grad, post.x, post.h_res, post.h_out, post.h_post, None)

    def fake(self) -> _PostGradients:
        post = self.inputs
        h_res = None if post.h_res is None else dense_like(post.h_res)
        return dense_like(post.x), h_res, dense_like(post.h_out), dense_like(post.h_post)
