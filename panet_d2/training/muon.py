"""AdamW, with Muon's orthogonal updates for the groups that ask for them."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

__all__ = ["Muon", "orthogonalized"]

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_RMS = 0.2


def orthogonalized(matrices: list[Tensor]) -> list[Tensor]:
    """Each is (M, Ni), with one M ≤ Ni. Newton-Schulz steps bring every singular value near 1."""
    a, b, c = _COEFFICIENTS
    # Each step multiplies x by a polynomial of x xᵀ, so all are done on those small matrices.
    gram = torch.stack([x @ x.T for x in matrices])
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-24)[:, None, None]
    gram, identity = gram / squared_norm, torch.eye(gram.shape[1], device=gram.device)
    total = identity
    for number in range(_ITERATIONS):
        step = torch.baddbmm(a * identity + b * gram, gram, gram, alpha=c)
        total = step @ total if number else step
        if number < _ITERATIONS - 1:
            gram = step @ gram @ step
    return [factor @ x for factor, x in zip(total * squared_norm.rsqrt(), matrices, strict=True)]


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for groups with ``orthogonal=True``, and AdamW for the rest.

    torch's own takes no convolutions, and works in bfloat16, which most CPUs lack.
    """

    def __init__(self, groups: list[dict[str, Any]], *, momentum: float, **adam: Any) -> None:
        super().__init__(groups, **adam)
        self.momentum = momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        every = self.param_groups
        for group in (group for group in every if group.get("orthogonal")):
            by_side = defaultdict(list)
            for parameter in (p for p in group["params"] if p.grad is not None):
                by_side[min(_matrix_shape(parameter))].append(parameter)
            for parameters in by_side.values():
                self._update(parameters, group)
        self.param_groups = [group for group in every if not group.get("orthogonal")]
        try:
            super().step()
        finally:
            self.param_groups = every

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        updates = orthogonalized([self._wide_direction(parameter) for parameter in parameters])
        for parameter, update in zip(parameters, updates, strict=True):
            rows, columns = _matrix_shape(parameter)
            # At AdamW's typical size, so that one rate and one decay serve both.
            rate = group["lr"] * _ADAM_RMS * max(rows, columns) ** 0.5
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            update = update.T if rows > columns else update
            parameter.sub_(update.reshape(parameter.shape), alpha=rate)

    def _wide_direction(self, parameter: Any) -> Tensor:
        """The gradient with Nesterov's momentum, as a matrix with no more rows than columns."""
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        velocity = state["momentum_buffer"].lerp_(parameter.grad, 1 - self.momentum)
        matrix = parameter.grad.lerp(velocity, self.momentum).flatten(1)
        return matrix.T if len(matrix) > matrix.shape[1] else matrix


def _matrix_shape(parameter: Tensor) -> tuple[int, int]:
    return len(parameter), parameter.numel() // len(parameter)
