"""AdamW, with Muon's orthogonal updates for the groups that ask for them."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["Muon", "orthogonalized"]

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAM_RMS = 0.2


def orthogonalized(matrices: Tensor) -> Tensor:
    """(B, M, N) with M ≤ N. Newton-Schulz steps bring every singular value near 1."""
    a, b, c = _COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    # Each step multiplies x by a polynomial of x xᵀ, so all can be done on that small matrix.
    gram, identity = x @ x.mT, torch.eye(x.shape[1], device=x.device)
    total = identity
    for number in range(_ITERATIONS):
        step = torch.baddbmm(a * identity + b * gram, gram, gram, alpha=c)
        total = step @ total if number else step
        if number < _ITERATIONS - 1:
            gram = step @ gram @ step
    return total @ x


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
            for parameter in (p for p in group["params"] if p.grad is not None):
                self._update(parameter, group)
        self.param_groups = [group for group in every if not group.get("orthogonal")]
        try:
            super().step()
        finally:
            self.param_groups = every

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        velocity = state["momentum_buffer"].lerp_(parameter.grad, 1 - self.momentum)
        rows = parameter.grad.lerp(velocity, self.momentum).flatten(1)[None]
        tall = rows.shape[1] > rows.shape[2]
        update = orthogonalized(rows.mT).mT if tall else orthogonalized(rows)
        # At AdamW's typical size, so that one rate and one decay serve both.
        rate = group["lr"] * _ADAM_RMS * max(rows.shape) ** 0.5
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(update.reshape(parameter.shape), alpha=rate)
