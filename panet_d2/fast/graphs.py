"""Replaying inference as CUDA graphs, one for each size of batch that keeps coming back."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.ramp import Ramp
from .giving_way import give_way
from .layers import kept_weights
from .private import is_watched, write_count

__all__ = ["Graphs"]

_MOST_GRAPHS = 8

Outputs = Sequence[Tensor | None]


class _Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: Outputs
    replay: Callable[[], None]
    weights: object  # They must outlive the graph, which knows only their addresses.

    def run(self, inputs: Sequence[Tensor]) -> Outputs:
        for slot, value in zip(self.inputs, inputs, strict=True):
            slot.copy_(value)
        self.replay()
        # The graphs share their memory, so the next replay of any may overwrite these.
        return [None if output is None else output.clone() for output in self.outputs]


def _weights(modules: list[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        yield from module.parameters(recurse=False)
        yield from module.buffers(recurse=False)


class Graphs:
    """A size is recorded when it comes a second time. Beyond the first few, sizes run as usual."""

    def __init__(self) -> None:
        self._failed = False
        self._start_anew(None, None)

    def __reduce__(self) -> tuple:
        return type(self), ()

    def _start_anew(self, settings: object, state: object) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._pool: Any = None
        self._settings, self._state = settings, state

    def __call__(
        self, function: Callable[..., Outputs], model: nn.Module, settings: object, *inputs: Tensor
    ) -> Outputs:
        """``function(*inputs)``, whose kernels depend on ``model`` and ``settings`` alone."""
        bucket = tuple((x.shape, x.dtype) for x in inputs), torch.is_inference_mode_enabled()
        # Looking over the model takes a good part of a pass's time, so the device goes ahead.
        recorded = settings == self._settings and bucket in self._graphs
        replayed = self._graphs[bucket].run(inputs) if recorded else None
        modules = list(model.modules())
        if any(map(is_watched, modules[1:])):  # A replay would not call the hook.
            return function(*inputs)
        state = (
            [(type(module), module.training) for module in modules],
            [(weight.data_ptr(), write_count(weight)) for weight in _weights(modules)],
            [module.share for module in modules if isinstance(module, Ramp)],
        )
        if (settings, state) != (self._settings, self._state):
            self._start_anew(settings, state)
        elif replayed is not None:
            return replayed
        # Autocast's copies of the weights would not outlast the graph. Compiled code is specific
        # to this setting, so the runs before the recording have it too.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return self._run_and_record(function, modules, bucket, inputs)
        finally:
            torch.set_autocast_cache_enabled(caching)

    def _run_and_record(
        self,
        function: Callable,
        modules: list[nn.Module],
        bucket: Hashable,
        inputs: Sequence[Tensor],
    ) -> Outputs:
        expected = function(*inputs)
        if bucket in self._seen and len(self._graphs) < _MOST_GRAPHS and not self._failed:
            try:
                slots = [x.clone() for x in inputs]
                outputs, replay = self._record(lambda: function(*slots))
                read = [weight.detach() for weight in _weights(modules)], kept_weights(modules)
                graph = _Graph(slots, outputs, replay, read)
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
