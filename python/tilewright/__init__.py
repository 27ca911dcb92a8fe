"""Five operators from Ascend CANN, for NumPy arrays and PyTorch tensors.

Every function reads its arguments in place, whatever their strides, and returns a PyTorch tensor
if it was given one and a NumPy array otherwise. Floats are float32, float16 or bfloat16.

A call's tensors must all be on one device. On a GPU the work goes to PyTorch's current stream, the
call returns without waiting for it, and a CUDA graph can capture it.

The API is `__all__`, here and in `tilewright.torch`. Every other module is private.
"""

from tilewright import _core
from tilewright._checkpoint import load_mx
from tilewright._finite import gradient_report, non_finite_check
from tilewright._graph import Graph, aggregate
from tilewright._mhc import (
    mhc_coefficients,
    mhc_post,
    mhc_post_pre,
    mhc_pre,
    mhc_reduce,
    mhc_sinkhorn,
)
from tilewright._mx import MXTensor, mx_dequantize, mx_grouped_matmul, mx_matmul, mx_quantize
from tilewright._runtime import set_num_threads, synchronize
from tilewright._scatter import (
    scatter,
    scatter_add,
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_max,
    scatter_mean,
    scatter_mean_div,
    scatter_min,
    scatter_mul,
    scatter_softmax,
    scatter_std,
    scatter_sum,
)
from tilewright._scatter_calls import ScatterPlan
from tilewright._segment import (
    gather_coo,
    gather_csr,
    segment_add_coo,
    segment_add_csr,
    segment_coo,
    segment_csr,
    segment_max_coo,
    segment_max_csr,
    segment_mean_coo,
    segment_mean_csr,
    segment_min_coo,
    segment_min_csr,
    segment_sum_coo,
    segment_sum_csr,
)
from tilewright._softmax import softmax_grad, softmax_grad_front

__version__: str = _core.version

__all__ = [
    "Graph",
    "MXTensor",
    "ScatterPlan",
    "aggregate",
    "gather_coo",
    "gather_csr",
    "gradient_report",
    "load_mx",
    "mhc_coefficients",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "mhc_reduce",
    "mhc_sinkhorn",
    "mx_dequantize",
    "mx_grouped_matmul",
    "mx_matmul",
    "mx_quantize",
    "non_finite_check",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_mean_div",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
    "set_num_threads",
    "softmax_grad",
    "softmax_grad_front",
    "synchronize",
]
