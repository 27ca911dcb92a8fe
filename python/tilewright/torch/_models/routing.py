"""The steps of a mixture, one by one, for experts to which an adapter adds.

`mx_experts` fuses both products with the activation, which leaves no place for an adapter's terms.
Here each product is a grouped one over the packed weights, plus each expert's low-rank factors
times the tokens that were routed to it. No dense weight is made, forward or backward.
"""

import torch

from tilewright.torch._models.placeholder import Update
from tilewright.torch._models.ranks import Share


class Routing:
    """The slots of this rank's experts, sorted by expert. Each of them is one row of a product.

    Args:
        index: [T, k], the expert of each token's slots.
    """

    def __init__(self, index: torch.Tensor, share: Share) -> None:
        experts, slots = index.flatten().sort(stable=True)
        bounds = torch.searchsorted(experts, torch.arange(share.total + 1, device=index.device))
        starts = bounds.tolist()
        if starts[0] > 0 or starts[-1] < len(slots):
            wrong = int(experts[0 if starts[0] else -1])
            raise IndexError(f"MXExperts: index must lie in [0, {share.total}), got {wrong}")
        own = slots[starts[share.start] : starts[share.stop]]
        self._shape = index.shape
        self._places = own // index.shape[1], own % index.shape[1]
        self.offsets = bounds[share.start : share.stop + 1] - starts[share.start]
        counts = {e: starts[e + 1] - starts[e] for e in range(share.start, share.stop)}
        # Without rows, the factors must still get a gradient: other ranks wait to add theirs to it.
        self._counts = {e: count for e, count in counts.items() if count} or {0: 0}

    def rows_of(self, x: torch.Tensor) -> torch.Tensor:
        """Each row has a slot of its own, so the gradient is summed in a fixed order."""
        return x[:, None].expand(*self._shape, x.shape[1])[self._places]

    def times(self, rows: torch.Tensor, update: Update) -> torch.Tensor:
        """Each row times its expert's term of an update [E, K, N], in float32."""
        used = torch.tensor(list(self._counts), device=rows.device)
        groups = list(rows.float().split_with_sizes(list(self._counts.values())))
        for factor in update.factors:
            matrices = factor[used].float().contiguous().unbind()
            groups = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
        return torch.cat(groups) * update.scale

    def weighted_sum(self, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """[T, H]. Slots of other ranks' experts add nothing."""
        terms = rows * weight[self._places][:, None]
        return terms.new_zeros(*self._shape, rows.shape[1]).index_put_(self._places, terms).sum(1)
