"""100 masks on a 6000×4000 image, pasted and encoded as RLE, against detectron2's way."""

import functools
from collections.abc import Callable

import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances

from panet_d2.bench.timing import time_in_turns
from panet_d2.bench.workload import Stopwatch
from panet_d2.inference.detections import to_detections

SIZE = (4000, 6000)


def make(stock: bool, count: int) -> Callable[[list], dict[str, float]]:
    torch.manual_seed(0)
    boxes = (torch.rand(count, 2, 2).sort(1).values * torch.tensor(SIZE[::-1])).flatten(1)
    grids = torch.nn.functional.interpolate(
        torch.randn(count, 1, 5, 5) * 4 + 2, 28, mode="bicubic"
    ).sigmoid()
    fields = {
        "pred_boxes": Boxes(boxes),
        "scores": torch.ones(count),
        "pred_classes": torch.zeros(count).long(),
    }

    def run(_: list) -> dict[str, float]:
        clock = Stopwatch(cuda=False)
        if stock:
            instances_to_coco_json(
                detector_postprocess(Instances(SIZE, pred_masks=grids, **fields), *SIZE), 0
            )
        else:
            to_detections(
                {
                    "instances": detector_postprocess(
                        Instances(SIZE, mask_grids=grids[:, 0], **fields), *SIZE
                    )
                }
            )
        clock.lap("all")
        return dict(clock.seconds)

    return run


if __name__ == "__main__":
    cases = {"detectron2": (True, 100), "ours": (False, 100), "ours, 1,000 masks": (False, 1000)}
    makers = {name: functools.partial(make, *case) for name, case in cases.items()}
    for name, (stages, peak) in time_in_turns(dict(makers), [[], []], cuda=False).items():
        print(f"{name}: {stages['all']:.3f} s, {peak / 1e6:.0f} MB more")
