"""All that the commands need to know about a kind of model. Each family registers itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

__all__ = ["Demand", "Family", "Settings", "family_of", "find_family", "register_family"]

Settings = dict[str, Any]


@dataclass(frozen=True)
class Demand:
    """What the hardware allows, and what the data asks for.

    Attributes:
        width: the channels of the neck and the heads.
        regions: a factor on the regions that an image gets.
        small_object: the side in pixels, at the test size, that a tenth of the objects stay under.
        objects: in an average image.
        transformer: the backbone is a plain ViT, whose deepest features have stride 16.
    """

    width: int
    regions: float
    small_object: float
    objects: float
    transformer: bool


def _nothing(*_: Any) -> Settings:
    return {}


@dataclass(frozen=True)
class Family:
    """A kind of model. It needs a name and ``classes_key``; the rest is optional.

    Attributes:
        classes_key, threshold_key: the config keys of the class count and the lowest score kept.
        semantic: it labels pixels, not objects.
        staged: it trains in stages, on images at their own size.
        roi_heads: it can take PANet's pooling and mask head, not just the neck.
        confident: the score from which a person would act on a detection.
        per_class_layers: a regular expression for the weights that have rows for each class.
        sharing_keys: the switches that make all classes share an output.
        required: the settings that it cannot train without.
        fit_sizes: settings for objects of these (width, height) in pixels, on images of this side.
        fit_key: a switch in its configs that asks for ``fit_sizes`` outside the automatic recipe.
        make_room: settings that let it find this many objects in one image.
        scale: the widths, levels and regions of its ``auto/`` config.
        variants: what ``panet compare`` trains, as settings by name with the baseline first. It is
            told whether the ablation was asked for. With none, PANet's parts are compared.
    """

    name: str
    classes_key: str
    threshold_key: str = ""
    semantic: bool = False
    staged: bool = False
    roi_heads: bool = False
    confident: float = 0.5
    per_class_layers: str = ""
    sharing_keys: tuple[str, ...] = ()
    required: Callable[[], Settings] = _nothing
    fit_sizes: Callable[[CfgNode, np.ndarray, float], Settings] = _nothing
    fit_key: str = ""
    make_room: Callable[[CfgNode, int], Settings] = _nothing
    scale: Callable[[Demand], Settings] = _nothing
    variants: Callable[[CfgNode, bool], dict[str, Settings]] = _nothing

    @property
    def catalog_prefix(self) -> str:
        """What the keys for its classes start with in detectron2's metadata."""
        return "stuff" if self.semantic else "thing"


_FAMILIES: dict[str, Family | Callable[[CfgNode], Family]] = {}


def register_family(architecture: str, family: Family | Callable[[CfgNode], Family]) -> None:
    """Say which family a ``MODEL.META_ARCHITECTURE`` and its subclasses belong to.

    Args:
        family: a function, if that depends on other keys too.
    """
    _FAMILIES[architecture] = family


def find_family(cfg: CfgNode) -> Family | None:
    name = cfg.MODEL.META_ARCHITECTURE
    built = META_ARCH_REGISTRY.get(name) if name in META_ARCH_REGISTRY else None
    for candidate in (name, *(base.__name__ for base in getattr(built, "__mro__", ()))):
        if family := _FAMILIES.get(candidate):
            return family if isinstance(family, Family) else family(cfg)
    return None


def family_of(cfg: CfgNode) -> Family:
    if family := find_family(cfg):
        return family
    raise ValueError(
        f"MODEL.META_ARCHITECTURE is {cfg.MODEL.META_ARCHITECTURE}, which belongs to no known "
        f"family: {', '.join(_FAMILIES)}. Describe yours with panet_d2.register_family"
    )
