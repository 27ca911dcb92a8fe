"""Names for type annotations."""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import numpy as np

if TYPE_CHECKING:
    import torch

Array: TypeAlias = np.ndarray[Any, Any]
Tensor: TypeAlias = Union[Array, "torch.Tensor"]

# A result is of the kind of the argument that this annotates.
SameKind = TypeVar("SameKind", bound=Tensor)
