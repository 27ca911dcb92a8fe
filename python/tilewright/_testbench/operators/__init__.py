"""Each operator as the test bench sees it, by name."""

from tilewright._testbench.operators.base import Operator, Sampled
from tilewright._testbench.operators.finite import NonFiniteCheck
from tilewright._testbench.operators.mhc import MhcPost
from tilewright._testbench.operators.mx import MxDequantize, MxMatmul, MxQuantize
from tilewright._testbench.operators.scatter import ScatterMean, ScatterMeanDiv
from tilewright._testbench.operators.softmax import SoftmaxGrad, SoftmaxGradFront

_SAMPLED: list[type[Sampled]] = [
    SoftmaxGradFront,
    SoftmaxGrad,
    NonFiniteCheck,
    MhcPost,
    ScatterMeanDiv,
    ScatterMean,
    MxMatmul,
]
SAMPLED = {op.name: op for op in _SAMPLED}
_PLANNED: list[type[Operator]] = [*_SAMPLED, MxQuantize, MxDequantize]
PLANNED = {op.name: op for op in _PLANNED}
