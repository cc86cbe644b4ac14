"""Replaying inference as CUDA graphs, one for each size of batch that keeps coming back."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .giving_way import give_way

__all__ = ["Graphs"]

_MOST_GRAPHS = 8

Outputs = Sequence[Tensor | None]


class _Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: Outputs
    replay: Callable[[], None]

    def run(self, inputs: Sequence[Tensor]) -> Outputs:
        for slot, value in zip(self.inputs, inputs, strict=True):
            slot.copy_(value)
        self.replay()
        # The graphs share their memory, so the next replay of any may overwrite these.
        return [None if output is None else output.clone() for output in self.outputs]


class Graphs:
    """A size is recorded when it comes a second time. Beyond the first few, sizes run as usual."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._settings: Hashable = None
        self._pool: Any = None
        self._failed = False

    def __reduce__(self) -> tuple:
        return type(self), ()

    def __call__(
        self, function: Callable[..., Outputs], settings: Hashable, *inputs: Tensor
    ) -> Outputs:
        """``function(*inputs)``. ``settings`` holds all else that its kernels depend on."""
        if settings != self._settings:
            self._graphs, self._seen, self._settings, self._pool = {}, set(), settings, None
        bucket = tuple((x.shape, x.dtype) for x in inputs)
        if bucket in self._graphs:
            return self._graphs[bucket].run(inputs)
        # Autocast's copies of the weights would not outlast the graph. Compiled code is specific
        # to this setting, so the runs before the recording have it too.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return self._run_and_record(function, bucket, inputs)
        finally:
            torch.set_autocast_cache_enabled(caching)

    def _run_and_record(
        self, function: Callable[..., Outputs], bucket: Hashable, inputs: Sequence[Tensor]
    ) -> Outputs:
        expected = function(*inputs)
        if bucket in self._seen and len(self._graphs) < _MOST_GRAPHS and not self._failed:
            try:
                slots = [x.clone() for x in inputs]
                graph = _Graph(slots, *self._record(lambda: function(*slots)))
                torch.testing.assert_close(graph.run(inputs), list(expected), atol=0.01, rtol=0.01)
                self._graphs[bucket] = graph
            except Exception as error:
                give_way("A CUDA graph", error)
                self._failed = True
        self._seen.add(bucket)
        return expected

    def _record(self, run: Callable[[], Outputs]) -> tuple[Outputs, Callable[[], None]]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        strictness = torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # A wait is harmless here, but during the capture it would spoil the stream.
            torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(stream):
                run()
            torch.cuda.set_sync_debug_mode(strictness)
            # Other threads may go on pinning memory meanwhile.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                return run(), graph.replay
        finally:
            torch.cuda.set_sync_debug_mode(strictness)
            torch.cuda.current_stream().wait_stream(stream)
