from collections.abc import Iterable, Mapping

from tilewright import _core
from tilewright._adapter import is_tensor
from tilewright._types import SameKind


def non_finite_check(tensors: Iterable[SameKind]) -> SameKind:
    """Whether any element of any tensor is NaN or infinite.

        flag = any(not isfinite(t).all() for t in tensors)

    Args:
        tensors: Any number of tensors, of any shapes. They may mix float64, float32, float16 and
            bfloat16, and may require gradients. A lone tensor counts as a list of one.

    Returns:
        The flag as float32 of shape [1]: 1.0 or 0.0.
    """
    if type(tensors) not in (list, tuple):
        if is_tensor(tensors):
            return _core.non_finite_check((tensors,))
        if isinstance(tensors, Mapping) or not isinstance(tensors, Iterable):
            raise TypeError(
                f"non_finite_check: tensors must be a list of tensors, got {type(tensors).__name__}"
            )
    return _core.non_finite_check(tuple(tensors))
