"""An embedding with a packed weight."""

from functools import cache
from typing import Any, cast

import torch
from torch import distributed, nn
from torch.nn import functional

from tilewright._mx import MXTensor
from tilewright.torch._models.matrix import PackedMatrix
from tilewright.torch._models.packed import dequantized, require_weight, unchecked
from tilewright.torch._models.ranks import added


class MXEmbedding(PackedMatrix, nn.Embedding):
    """An `nn.Embedding` with a frozen, packed weight. A look-up decodes only the rows it asks for.

    Args:
        weight: An MXTensor with a row for each id. Its bytes are shared if they are dense and
            writable.
        padding_idx: It changes no value, but an adapter leaves that row untrained.
        dtype: Of the result, until `to` or its like changes that. It defaults to PyTorch's.
        group: Ranks that each keep a run of the rows. They must all pass the same ids, and all
            get the whole result.
    """

    def __init__(
        self,
        weight: MXTensor[Any],
        padding_idx: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Embedding's would allocate a dense weight
        require_weight("MXEmbedding: weight", weight, "N, K")
        rows, self.embedding_dim = weight.shape
        if padding_idx is not None and not -rows <= padding_idx < rows:
            raise ValueError(
                f"MXEmbedding: padding_idx must lie in [{-rows}, {rows}), got {padding_idx}"
            )
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"MXEmbedding: dtype must be a float dtype of PyTorch, got {dtype}")
        self.num_embeddings = rows
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self.max_norm, self.norm_type = None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        self._hold(weight, group)
        self._show_weight(dtype)

    def _take_over_from(self, dense: nn.Module) -> None:
        """It keeps all of `dense` but the weight: its hooks, and whatever its class adds."""
        own = ("_parameters", "_buffers", "weight")
        vars(self).update({name: value for name, value in vars(dense).items() if name not in own})
        self._parameters.update({n: p for n, p in dense._parameters.items() if n != "weight"})
        self._buffers.update(dense._buffers)
        dense_class: type = type(dense)
        self.__class__ = _packed_class(dense_class)
        super()._take_over_from(dense)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """`input` holds int32 or int64 ids. One that has no row is an IndexError, as usual."""
        share, dtype = self._share, cast(torch.Tensor, self._parameters["weight"]).dtype
        if share.group is None:
            return self._rows(input, dtype)
        # Every rank looks each id up among all the rows, so that all raise if one is wrong.
        places = torch.arange(share.total, device=input.device)[:, None] - share.start
        places, count = functional.embedding(input, places), share.stop - share.start
        own = places.new_zeros(*input.shape, self.embedding_dim, dtype=dtype)
        if count:
            rows = self._rows(places[..., 0].clamp(0, count - 1), dtype)
            own = torch.where((places >= 0) & (places < count), rows, own)
        whole: torch.Tensor = added(own, share)
        return whole

    def _rows(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        buffers = cast(dict[str, Any], self._buffers)
        data = functional.embedding(ids, buffers["weight_packed"])
        scale = functional.embedding(ids, buffers["weight_scale"])
        factors = buffers["weight_tensor_scale"]
        if factors is not None:
            factors = functional.embedding(ids, factors[:, None])[..., 0]
        return dequantized(unchecked(data, scale, self._format, self._k, factors), dtype)

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle finds a class by its name, and `_packed_class` makes classes that have none."""
        if (dense_class := vars(type(self)).get("_dense_class")) is None:
            return super().__reduce_ex__(protocol)
        return _blank, (dense_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def _packed_class(kind: type) -> type[MXEmbedding]:
    """A subclass, such as Gemma's, keeps its `forward`, whose `super().forward` becomes ours."""
    if kind is nn.Embedding:
        return MXEmbedding
    return type(f"MX{kind.__name__}", (kind, MXEmbedding), {"_dense_class": kind})


def _blank(kind: type) -> MXEmbedding:
    return object.__new__(_packed_class(kind))
