"""Five operators from Ascend CANN, for NumPy arrays and PyTorch tensors.

Every function reads its arguments in place, whatever their strides, and returns a PyTorch tensor
if it was given one and a NumPy array otherwise. Floats are float32, float16 or bfloat16.

A call's tensors must all be on one device. On a GPU the work goes to PyTorch's current stream, the
call returns without waiting for it, and a CUDA graph can capture it.
"""

from tilewright import _core
from tilewright._finite import non_finite_check
from tilewright._mhc import mhc_post
from tilewright._mx import MXTensor, mx_dequantize, mx_matmul, mx_quantize
from tilewright._runtime import set_num_threads, synchronize
from tilewright._scatter import scatter_mean, scatter_mean_div
from tilewright._softmax import softmax_grad, softmax_grad_front

__version__: str = _core.version

__all__ = [
    "MXTensor",
    "mhc_post",
    "mx_dequantize",
    "mx_matmul",
    "mx_quantize",
    "non_finite_check",
    "scatter_mean",
    "scatter_mean_div",
    "set_num_threads",
    "softmax_grad",
    "softmax_grad_front",
    "synchronize",
]
