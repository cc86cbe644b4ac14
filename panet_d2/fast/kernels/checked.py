"""A kernel is used only after it has matched the plain path, on this device and in this process."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...layers.full_precision import full_precision
from ..giving_way import give_way

__all__ = ["CHECKS", "assert_same_function", "example", "launch", "usable"]

# By a kernel's name: a function of a device and the kernel's settings, which raises on a fault.
CHECKS: dict[str, Callable[..., None]] = {}
_passed: set[tuple] = set()
_given_up: set[str] = set()


@torch.compiler.assume_constant_result
def usable(name: str, device: torch.device, *settings: Any) -> bool:
    """Whether to run a kernel. ``settings`` holds all that Triton builds a separate binary for."""
    if device.type == "meta":
        return True
    if name in _given_up or (device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1"):
        return False
    key = name, device, *settings
    if key not in _passed:
        try:
            with torch.inference_mode(False), torch.enable_grad(), full_precision(device):
                CHECKS[name](device, *settings)
            _passed.add(key)
        except Exception as error:  # Triton, its compilers and the driver all raise their own.
            give_way(f"The {name} kernel", error)
            _given_up.add(name)
            return False
    return True


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Run a function of ``programs.py`` on the device of its first argument."""
    from . import programs  # It needs Triton, which is optional.

    device = arguments[0].device
    if min(grid) > 0:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            getattr(programs, name)[grid](*arguments, **constants)


def example(*shape: int, device: torch.device, seed: int = 0) -> Tensor:
    """Values from 0 to 1, drawn without disturbing the generator that a training run depends on."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, device="cpu").to(device)


def assert_same_function(kernel: Callable, plain: Callable, inputs: Sequence[Tensor]) -> None:
    """Compare values and gradients. The plain path gets the same inputs in float32."""
    results = []
    for function, values in ((kernel, inputs), (plain, [x.float() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in values]
        output = function(*leaves)
        grad = example(*output.shape, device=output.device, seed=1).sub_(0.5).to(inputs[0].dtype)
        results.append([output.detach(), *torch.autograd.grad(output, leaves, grad.to(output))])
    tolerance = max(torch.finfo(inputs[0].dtype).eps, 2e-4)
    for actual, expected in zip(*results, strict=True):
        if not (actual.float() - expected).norm() <= tolerance * expected.norm():
            raise ArithmeticError("its results differ")
