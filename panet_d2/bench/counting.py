"""What a pass asks of its device: how many kernels, and how many waits for them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

__all__ = ["count_work", "tally"]

_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize")
_LABEL = "counted pass"


def count_work(run: Callable[[], Any], *, cuda: bool) -> dict[str, int]:
    """On a CPU, which has neither, the operators that Python calls."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * cuda]
    with profile(activities=activities) as profiler, record_function(_LABEL):
        run()
    return tally(profiler.events(), cuda=cuda)


def tally(events: Sequence[Any], *, cuda: bool) -> dict[str, int]:
    if not cuda:
        return {"operators": sum(map(_is_outermost_operator, events))}
    on_device = [event for event in events if event.device_type == DeviceType.CUDA]
    on_host = [event for event in events if event.device_type != DeviceType.CUDA]
    # The profiler itself waits once the pass is over.
    end = max(event.time_range.end for event in on_host if event.name == _LABEL)
    return {
        "kernels": sum(not event.is_user_annotation for event in on_device),
        "waits": sum(event.name in _WAITS and event.time_range.start < end for event in on_host),
    }


def _is_outermost_operator(event: Any) -> bool:
    def is_operator(name: str) -> bool:
        return "::" in name and not name.startswith(("autograd", "torch::"))

    parent = event.cpu_parent
    while parent and not is_operator(parent.name):
        parent = parent.cpu_parent
    return parent is None and is_operator(event.name)
