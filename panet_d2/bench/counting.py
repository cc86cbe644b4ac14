"""What a pass asks of its device: how many kernels, and how many waits for them."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

__all__ = ["count_work"]

_READS = {"aten::item", "aten::nonzero", "aten::equal", "torchvision::nms"}


def count_work(run: Callable[[], Any], *, cuda: bool) -> dict[str, int]:
    """A CPU has neither. There they are torch's operators, and those of them that read a result."""
    if not cuda:
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            run()
        names = Counter(event.name for event in profiler.events() if _is_outermost(event))
        return {"kernels": names.total(), "waits": sum(names[name] for name in _READS)}
    strictness = torch.cuda.get_sync_debug_mode()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode(strictness)
        torch.cuda.synchronize()
    return {
        "kernels": sum(event.device_type == DeviceType.CUDA for event in profiler.events()),
        "waits": sum("called a synchronizing" in str(warning.message) for warning in caught),
    }


def _is_outermost(event: Any) -> bool:
    """An operator that no other operator called. A conversion to a Python value does not count."""

    def is_operator(name: str) -> bool:
        return "::" in name and not name.startswith(("autograd", "torch::", "aten::is_nonzero"))

    parent = event.cpu_parent
    while parent and not is_operator(parent.name):
        parent = parent.cpu_parent
    return parent is None and is_operator(event.name)
