"""SOLO's head and STLNet's texture branch against their direct forms on stock modules."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from panet_d2 import TextureBranch, accelerate
from panet_d2.bench.references import use_direct_form
from panet_d2.bench.timing import time_in_turns
from panet_d2.bench.workload import Stopwatch
from panet_d2.modeling.solo.heads import VanillaHead
from panet_d2.modeling.stlnet.texture import PyramidTexture

CANVAS = (800, 1344)


def solo_head(training: bool) -> tuple[torch.nn.Module, Callable[[], Any]]:
    """30 cells a level in training, and 100 at test."""
    head = VanillaHead(in_channels=256, num_classes=80)
    maps = [torch.randn(1, 256, CANVAS[0] // s, CANVAS[1] // s) for s in head.strides]
    cells = {level: [torch.arange(30 if training else 100)] for level in range(len(maps))}
    size = None if training else (CANVAS[0] // 4, CANVAS[1] // 4)
    return head, lambda: [*head(maps), *head.masks(maps, maps, cells, size)]


def on_noise(kind: type, shape: tuple[int, ...], training: bool) -> tuple[Any, Callable[[], Any]]:
    module, x = kind(), torch.randn(shape, requires_grad=training)
    return module, lambda: [module(x)]


CASES: dict[str, tuple[Callable, bool]] = {
    "SOLO's head, inference": (solo_head, False),
    "SOLO's head, training": (solo_head, True),
    "STLNet's PTFEM, 2×512×96×96, training": (
        functools.partial(on_noise, PyramidTexture, (2, 512, 96, 96)),
        True,
    ),
    "STLNet's branch, 1×768×120×240, inference": (
        functools.partial(on_noise, TextureBranch, (1, 768, 120, 240)),
        False,
    ),
}


def make(case: str, prepare: Callable) -> Callable[[list], dict[str, float]]:
    build, training = CASES[case]
    module, forward = build(training)
    prepare(module).train(training)

    def run(_: list) -> dict[str, float]:
        clock = Stopwatch(cuda=False)
        with torch.set_grad_enabled(training):
            outputs = forward()
        if training:
            torch.stack([output.square().mean() for output in outputs]).sum().backward()
        clock.lap("all")
        return dict(clock.seconds)

    return run


if __name__ == "__main__":
    for name in (name for name in CASES if all(word in name for word in sys.argv[1:])):
        forms = {"direct": use_direct_form, "ours": accelerate}
        makers = {form: functools.partial(make, name, prepare) for form, prepare in forms.items()}
        timed = time_in_turns(dict(makers), [[]] * (1 if "SOLO" in name else 5), cuda=False)
        print(
            name,
            *(f"{form} {t['all']:.2f} s, {peak / 1e6:.0f} MB" for form, (t, peak) in timed.items()),
            sep="; ",
        )
