"""What tilewright adds to PyTorch itself. Importing it registers the operators."""

from tilewright.torch import _experts as _experts
from tilewright.torch import _finite as _finite
from tilewright.torch import _graph as _graph
from tilewright.torch import _mhc as _mhc
from tilewright.torch import _mhc_pre as _mhc_pre
from tilewright.torch import _mx as _mx
from tilewright.torch import _mx_matmul as _mx_matmul
from tilewright.torch import _scatter as _scatter
from tilewright.torch import _softmax as _softmax
from tilewright.torch._accelerate import accelerate
from tilewright.torch._hyper_connection import HyperConnection
from tilewright.torch._loss_scaling import GradScaler, clip_grad_norm_
from tilewright.torch._models.embedding import MXEmbedding
from tilewright.torch._models.experts import MXExperts
from tilewright.torch._models.linear import MXLinear
from tilewright.torch._models.pretrained import from_pretrained
from tilewright.torch._models.quantize import quantize_

__all__ = [
    "GradScaler",
    "HyperConnection",
    "MXEmbedding",
    "MXExperts",
    "MXLinear",
    "accelerate",
    "clip_grad_norm_",
    "from_pretrained",
    "quantize_",
]
