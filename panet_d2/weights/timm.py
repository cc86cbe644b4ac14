"""ImageNet backbones from the Hugging Face hub, named ``hf://timm/resnet50.tv_in1k``."""

import re
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.file_io import PathHandler, PathManager
from torch import Tensor

from ..files import atomic_write, read_json
from ..modeling.backbone.timm import create_network
from .architectures import is_plain_resnet
from .hub import hub_errors

__all__ = [
    "HUB_PREFIX",
    "convert_resnet",
    "hub_architecture",
    "hub_file",
    "hub_name",
    "hub_settings",
    "is_torchvision_resnet",
    "resnet_key",
]

HUB_PREFIX = "hf://"
_RESNET_KEY = re.compile(
    r"(?:layer(?P<stage>[1-4])\.(?P<block>\d+)\.)?"
    r"(?:conv(?P<conv>\d)|bn(?P<norm>\d)|downsample\.(?P<shortcut>[01]))\.(?P<name>\w+)"
)


def is_torchvision_resnet(state: dict[str, Any]) -> bool:
    return "layer1.0.conv1.weight" in state and all(resnet_key(k) or k[:3] == "fc." for k in state)


def resnet_key(key: str) -> str | None:
    """detectron2's name for a key of torchvision's or timm's plain ResNet."""
    if not (match := _RESNET_KEY.fullmatch(key)):
        return None
    block = f"res{int(match['stage']) + 1}.{match['block']}" if match["stage"] else "stem"
    layer = "shortcut" if match["shortcut"] else f"conv{match['conv'] or match['norm']}"
    norm = ".norm" if match["norm"] or match["shortcut"] == "1" else ""
    return f"{block}.{layer}{norm}.{match['name']}"


def convert_resnet(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Only the classifier is dropped."""
    converted = {}
    for key, tensor in state.items():
        if not (key.startswith("fc.") or key.endswith("num_batches_tracked")):
            if not (new := resnet_key(key)):
                raise ValueError(
                    f"These weights are not a plain ResNet or ResNeXt: they have {key}"
                )
            converted[new] = tensor
    return converted


def _feature_weights(name: str, file: Path) -> dict[str, Tensor]:
    """The weights as ``TimmBackbone`` holds them. timm itself knows what to rename and drop."""
    card = read_json(hub_file(name, "config.json"))
    model = create_network(
        card["architecture"],
        pretrained=True,
        pretrained_cfg_overlay={"file": str(file), "num_classes": card["num_classes"]},
    )
    return {f"bottom_up.model.{key}": tensor for key, tensor in model.state_dict().items()}


def hub_file(name: str, file: str) -> Path:
    import huggingface_hub

    repository = name.removeprefix(HUB_PREFIX)
    with hub_errors(name):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, file))


def hub_architecture(name: str) -> str:
    return read_json(hub_file(name, "config.json"))["architecture"]


def hub_name(network: str) -> str:
    """The weights of a timm network: those that its name gives, or else timm's default."""
    import timm

    card = timm.get_pretrained_cfg(network) if timm.is_model(network) else None
    if not (card and card.hf_hub_id):
        raise ValueError(
            f"MODEL.TIMM.NAME {network!r} has no weights on the hub; set MODEL.WEIGHTS"
        )
    return HUB_PREFIX + card.hf_hub_id


def hub_settings(name: str | None) -> dict[str, Any]:
    """The config values that these weights were trained with; with no name, torchvision's."""
    card = read_json(hub_file(name, "config.json")).get("pretrained_cfg", {}) if name else {}
    return {
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_MEAN": [round(255 * v, 4) for v in card.get("mean", (0.485, 0.456, 0.406))],
        "MODEL.PIXEL_STD": [round(255 * v, 4) for v in card.get("std", (0.229, 0.224, 0.225))],
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
    }


class _HubHandler(PathHandler):
    """Lets any detectron2 checkpointer load a hub name, through a converted copy in the cache."""

    def _get_supported_prefixes(self) -> list[str]:
        return [f"{HUB_PREFIX}timm/"]

    def _get_local_path(self, path: str, **_: Any) -> str:
        from filelock import FileLock
        from huggingface_hub import cached_assets_path
        from safetensors.torch import load_file

        source = hub_file(path, "model.safetensors")
        folder = cached_assets_path("panet_d2", path.removeprefix(HUB_PREFIX), source.parent.name)
        converted = folder / "detectron2-2.pth"  # The number rises when the conversion changes.
        with FileLock(folder / "lock"):
            if not converted.exists():
                state = load_file(source)
                plain = is_torchvision_resnet(state) and is_plain_resnet(hub_architecture(path))
                state = convert_resnet(state) if plain else _feature_weights(path, source)
                with atomic_write(converted) as file:
                    torch.save(
                        {"model": state, "__author__": "timm", "matching_heuristics": True}, file
                    )
        return str(converted)

    def _open(self, path: str, mode: str = "r", **kwargs: Any) -> Any:
        return PathManager.open(self._get_local_path(path), mode, **kwargs)


PathManager.register_handler(_HubHandler())
