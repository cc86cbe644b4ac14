"""Small models and uneven batches for the tests of the GPU's path."""

import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from helpers import SMALL_VIT, TINY, pairs

from panet_d2 import load_config

R18 = TINY | {
    "MODEL.RESNETS.NORM": "FrozenBN",
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
}
DEFAULT = SMALL_VIT | {"MODEL.TIMM.TOKEN_DROPOUT": 0.0, "MODEL.TIMM.CACHE_GIB": 0.0}


def config(name, settings):
    return load_config(name, pairs(settings))


def scene(objects=(3, 0, 2), size=(70, 101)):
    """Images of several sizes. The first has polygons for its masks, and the others bitmaps."""
    random, items = np.random.default_rng(0), []
    for number, count in enumerate(objects):
        height, width = size[0] - 9 * (number % 3), size[1] - 13 * (number % 3)
        corner = random.random((count, 2)) * [width - 40, height - 35]
        boxes = np.hstack([corner, corner + random.uniform(15, 35, (count, 2))])
        masks = PolygonMasks([[box[[0, 1, 2, 1, 2, 3]]] for box in boxes])
        targets = Instances((height, width), gt_boxes=Boxes(torch.from_numpy(boxes)))
        targets.gt_classes = torch.arange(count) % 2
        if count:
            targets.gt_masks = (
                BitMasks.from_polygon_masks(masks, height, width) if number else masks
            )
        image = torch.from_numpy(random.integers(0, 256, (3, height, width), np.uint8))
        items.append({"image": image, "instances": targets})
    return items
