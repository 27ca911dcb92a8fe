"""Turns a layer's sample inputs into the feedback that GPTQ needs."""

import math

import torch

from tilewright._rounding import Feedback

_PANEL = 256

# Samples show a layer's inputs only roughly, and GPTQ would exploit their accidents. So the
# Hessian's diagonal is raised by this share, and by more where a channel has few samples.
_LEAST_DAMPING = 0.05

# In some layers a few tokens are thousands of times larger than the rest, and the next norm hides
# their errors. Left as they are, they would have GPTQ spoil all other tokens to suit them.
_MOST_TOKEN_SIZE = 2
"""The norm that a token counts with at most, over the median token's."""

# Attention rests on a text's first token, so an error there reaches every later one.
_FIRST_TOKEN_WEIGHT = 6


def _weighted_rows(inputs: torch.Tensor, counts: torch.Tensor | None) -> torch.Tensor:
    """[T, K] in float32, with each token scaled by how much its error matters."""
    sizes: torch.Tensor = torch.linalg.vector_norm(
        inputs, dim=-1, keepdim=True, dtype=torch.float32
    )
    if not sizes.isfinite().all():
        raise OverflowError
    weights = (sizes[sizes > 0].median() * _MOST_TOKEN_SIZE / sizes).nan_to_num(0).clamp(max=1)
    if counts is not None:
        weights *= counts
    elif inputs.ndim == 3:
        weights[:, 0] *= _FIRST_TOKEN_WEIGHT
    return (inputs * weights).reshape(-1, inputs.shape[-1])


def _second_moments(x: torch.Tensor) -> torch.Tensor:
    """x^T x. It is symmetric, so only the panels on and below the diagonal are computed."""
    k = x.shape[1]
    moments = x.new_empty(k, k)
    for start in range(0, k, _PANEL):
        stop = start + _PANEL
        moments[start:stop, :stop] = x[:, start:stop].T @ x[:, :stop]
        moments[:start, start:stop] = moments[start:stop, :start].T
    return moments


def _order(energy: torch.Tensor, block: int) -> torch.Tensor:
    """The busiest channels go first, while most others can still make up for them.

    Blocks move as wholes and columns only within them, so the file needs no permutation.
    """
    in_blocks = energy.view(-1, block)
    starts = torch.arange(0, len(energy), block, device=energy.device)[:, None]
    within = in_blocks.argsort(dim=1, descending=True, stable=True) + starts
    return within[in_blocks.amax(1).argsort(descending=True, stable=True)].flatten()


def feedback_from(inputs: torch.Tensor, counts: torch.Tensor | None, block: int) -> Feedback | None:
    """There is no feedback if the inputs are all zero.

    Args:
        inputs: [..., K]. With three axes they are taken for [texts, tokens, K].
        counts: For an expert's inputs [T, K], their routing weights [T, 1].

    Raises:
        OverflowError: The inputs hold NaN or Inf, or their squares overflow.
    """
    tokens = math.prod(inputs.shape[:-1])
    hessian = _second_moments(_weighted_rows(inputs, counts))
    energy = hessian.diagonal()
    if not energy.isfinite().all():
        raise OverflowError
    if not (is_live := energy > 0).any():
        return None
    hessian /= energy[is_live].median()
    order = _order(energy, block)

    # A dead channel is linked to no other, so it is rounded to nearest, and counts as a typical
    # one. The damping does not follow the mean, which a few huge channels would set.
    energy[~is_live] = 1
    energy += (_LEAST_DAMPING + len(energy) / tokens) * (energy + 1) / 2

    # Cholesky gives H = U^T U. In the opposite order, U is the lower triangle that we need.
    backwards = order.flip(0)
    hessian = hessian[backwards[:, None], backwards]
    factor = torch.linalg.cholesky(hessian, upper=True).flip(0, 1)
    return Feedback(order.cpu().numpy(), factor.contiguous().cpu().numpy())
