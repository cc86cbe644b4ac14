"""ImageNet classifiers without their last layer, read out at pool5, fc6 or fc7."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

__all__ = ["Network", "build_network"]

_POOL5_VALUES = 9216


class Network(nn.Module):
    """Maps (R, 3, S, S) windows to an (R, D) feature for each layer, up to the ``last``."""

    layers: tuple[str, ...] = ("pool5", "fc6", "fc7")

    def __init__(self, features: nn.Module, classifier: nn.Sequential, grid: int) -> None:
        super().__init__()
        self.features, self.classifier, self.grid = features, classifier, grid

    def forward(self, windows: Tensor, last: str = "fc7") -> dict[str, Tensor]:
        x = F.adaptive_avg_pool2d(self.features(windows), self.grid).flatten(1)
        found = {"pool5": x}
        for layer in self.classifier:
            if last in found and not self.training:
                break
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                found[self.layers[len(found)]] = x
        return found | {"top": x}  # With the dropout that the softmax layer trains on.


class _TimmNetwork(Network):
    """fc7 is what the ImageNet classifier reads, and pool5 the last map, pooled to a few cells."""

    layers = ("pool5", "fc7")

    def __init__(self, name: str, **arguments: Any) -> None:
        import timm

        nn.Module.__init__(self)
        try:
            self.model: Any = timm.create_model(name, num_classes=0, **arguments)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"MODEL.CLASSIC_RCNN.NETWORK is {name!r}; choose caffenet, alexnet, vgg16 or one "
                f"of timm's classifiers ({error})"
            ) from error
        timm.layers.freeze_batch_norm_2d(self.model)  # Windows are mostly background.

    def forward(self, windows: Tensor, last: str = "fc7") -> dict[str, Tensor]:
        x = self.model.forward_features(windows)
        top = self.model.forward_head(x, pre_logits=True)
        if x.dim() == 3:  # A transformer's tokens.
            x = x[:, getattr(self.model, "num_prefix_tokens", 0) :]
            x = x.unflatten(1, (math.isqrt(x.shape[1]), -1))
        if x.shape[1] != self.model.num_features:
            x = x.permute(0, 3, 1, 2)
        grid = min(max(math.isqrt(_POOL5_VALUES // x.shape[1]), 1), x.shape[2])
        return {"pool5": F.adaptive_avg_pool2d(x, grid).flatten(1), "fc7": top, "top": top}


def _caffenet() -> Network:
    """The paper's AlexNet. torchvision's has no groups and no response normalisation."""

    def pool_and_norm() -> list[nn.Module]:
        return [nn.MaxPool2d(3, 2), nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75)]

    features = nn.Sequential(
        *(nn.Conv2d(3, 96, 11, stride=4), nn.ReLU(), *pool_and_norm()),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU(), *pool_and_norm()),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
    )
    classifier = nn.Sequential(
        *(nn.Linear(_POOL5_VALUES, 4096), nn.ReLU(), nn.Dropout()),
        *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()),
    )
    return Network(features, classifier, 6)


def build_network(name: str, window: int, **arguments: Any) -> tuple[Network, dict[str, int]]:
    """The network, and the width of each of its layers for windows of this side."""
    if name == "caffenet":
        network = _caffenet()
    elif name in ("alexnet", "vgg16"):
        stock = torchvision.models.get_model(name)
        network = Network(stock.features, stock.classifier[:-1], stock.avgpool.output_size[0])
    else:
        network = _TimmNetwork(name, **arguments)
    try:
        with torch.no_grad():
            sample = network.eval()(torch.zeros(1, 3, window, window))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"{name} cannot take MODEL.CLASSIC_RCNN.WARP.SIZE {window}: {error}"
        ) from error
    return network.train(), {layer: x.shape[1] for layer, x in sample.items()}
