"""SAM 2.1, prompted with boxes."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from ..data.identity import image_digest
from ..files import read_json
from ..masks.rle import Rle, from_patch
from ..weights.hub import HubRepository

__all__ = ["DEFAULT_MODEL", "BoxSegmenter"]

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"

Window = tuple[int, int, int, int]  # left, top, right, bottom

# Raise this when the masks change, so that those in users' caches are made again.
_METHOD = 1
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
# At SAM's own cut of 0, masks fall a little short of the outlines that people draw.
_THRESHOLD = -1.0
_SPECK = 0.01  # Islands and holes below this share of a mask are noise.
# SAM's masks have 256 cells a side. An object that would span under five gets a closer view.
_SMALLEST_SHARE = 1 / 48
_SMALLEST_WINDOW = 384
_BOXES_AT_ONCE = {"cpu": 1, "cuda": 32}  # On a CPU, a batch only overflows the caches.


class BoxSegmenter:
    """Gives the mask of the object in each box. The weights are loaded when first needed.

    Args:
        model: the Hugging Face name of a SAM 2 or 2.1 model, or a folder that holds one.
        device: by default a GPU, if there is one.
    """

    def __init__(self, model: str | Path = DEFAULT_MODEL, device: str | None = None) -> None:
        if find_spec("transformers") is None:
            raise ImportError("Labelling needs transformers: pip install 'panet_d2[label]'")
        self.folder = _model_folder(str(model))
        try:
            self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"The device {device!r} cannot be used: {error}") from error
        weights = [image_digest(path) for path in sorted(self.folder.glob("*.safetensors"))]
        if not weights:
            raise ValueError(f"{model} has no weights in the safetensors format")
        # Equal for two segmenters that give the same masks.
        self.identity = hashlib.sha256(f"{_METHOD} {weights}".encode()).hexdigest()[:16]

    @functools.cached_property
    def _model(self) -> Any:
        from transformers import Sam2Config, Sam2Model
        from transformers.utils import logging

        # The published files describe the video model, of which the image model is a part.
        settings = read_json(self.folder / "config.json") | {"model_type": Sam2Config.model_type}
        had_bars = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()  # It would draw one for reading the file.
        try:
            model = Sam2Model.from_pretrained(self.folder, config=Sam2Config.from_dict(settings))
        finally:
            if had_bars:
                logging.enable_progress_bar()
        return model.eval().to(self.device)  # type: ignore[arg-type]

    @torch.inference_mode()
    def __call__(self, picture: np.ndarray, boxes: list[list[float]]) -> list[Rle]:
        """``picture`` is (H, W, 3) BGR, and each box x1, y1, x2, y2. A mask may be empty."""
        height, width = picture.shape[:2]
        in_window: dict[Window, list[int]] = defaultdict(list)
        for index, box in enumerate(boxes):
            in_window[_window_for(box, height, width)].append(index)
        masks = {}
        for (left, top, right, bottom), indices in in_window.items():
            local = np.array([boxes[index] for index in indices]) - [left, top, left, top]
            view = picture[top:bottom, left:right]
            for index, box, logits in zip(indices, local, self._logits(view, local), strict=True):
                patch, x, y = _mask_in_box(logits, box, *view.shape[:2])
                masks[index] = from_patch(patch, left + x, top + y, height, width)
        return [masks[index] for index in range(len(boxes))]

    def _logits(self, view: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
        """For each box, a coarse map of the whole view that is positive on the object."""
        side = self._model.config.prompt_encoder_config.image_size
        height, width = view.shape[:2]
        method = cv2.INTER_AREA if min(height, width) > side else cv2.INTER_LINEAR
        rgb = cv2.cvtColor(cv2.resize(view, (side, side), interpolation=method), cv2.COLOR_BGR2RGB)
        pixels = (torch.from_numpy(rgb).permute(2, 0, 1) / 255 - _MEAN) / _STD
        # The encoder is nearly all of the work. The decoder, which draws the edge, stays exact.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=_has_bfloat16(self.device)):
            features = self._model.get_image_embeddings(pixels[None].to(self.device))
        features = [level.float() for level in features]
        prompts = torch.from_numpy(boxes * side / [width, height, width, height]).float()
        for batch in prompts.to(self.device).split(_BOXES_AT_ONCE.get(self.device.type, 8)):
            output = self._model(
                image_embeddings=features, input_boxes=batch[None], multimask_output=False
            )
            yield from output.pred_masks[0, :, 0].cpu().numpy()


def _has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware itself computes in it. Where it is emulated, it is far slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return device.type == "cpu" and bool(native and native())


def _model_folder(model: str) -> Path:
    folder, weights = Path(model).expanduser(), []
    if not folder.is_dir():
        repository = HubRepository(model.removeprefix("hf://"))
        folder = repository.fetch("config.json").parent
        weights = [name for name in repository.files if ".safetensors" in name]
    settings = read_json(folder / "config.json") if (folder / "config.json").is_file() else None
    if not (isinstance(settings, dict) and settings.get("model_type") in ("sam2", "sam2_video")):
        raise ValueError(f"{model} is not a SAM 2 model in the format of transformers")
    for name in weights:
        repository.fetch(name)
    return folder


def _window_for(box: list[float], height: int, width: int) -> Window:
    """The whole image; or for a small object in a large one, the cell of a grid that holds it."""
    x0, y0, x1, y1 = box
    side = max(height, width)
    while max(x1 - x0, y1 - y0) < side * _SMALLEST_SHARE and side >= 2 * _SMALLEST_WINDOW:
        side = (side + 1) // 2
    left, top = int((x0 + x1) / 2 // side * side), int((y0 + y1) / 2 // side * side)
    margin = side // 16  # More than the size of any object that is given a cell of this side.
    right, bottom = min(left + side + margin, width), min(top + side + margin, height)
    # A cell that the image's edge cuts short is widened, so that objects keep their proportions.
    left, top = min(left, right - side) - margin, min(top, bottom - side) - margin
    return max(left, 0), max(top, 0), right, bottom


def _mask_in_box(
    logits: np.ndarray, box: np.ndarray, height: int, width: int
) -> tuple[np.ndarray, int, int]:
    """The mask inside the box, and its left and top. The logits cover ``height`` by ``width``."""
    left, top = np.minimum(np.rint(box[:2]), [width - 1, height - 1]).astype(int).tolist()
    size = np.maximum(np.rint(box[2:]) - [left, top], 1).astype(int).tolist()
    x, y = logits.shape[1] / width, logits.shape[0] / height
    to_logits = np.array([[x, 0, (left + 0.5) * x - 0.5], [0, y, (top + 0.5) * y - 0.5]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    fine = cv2.warpAffine(logits, to_logits, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return _without_specks(fine > _THRESHOLD), left, top


def _without_specks(mask: np.ndarray) -> np.ndarray:
    smallest = _SPECK * np.count_nonzero(mask)
    mask = np.pad(mask, 1)  # The corners of the box then join the outside, and are no holes.
    for value, neighbours in ((False, 4), (True, 8)):
        regions = (mask == value).view(np.uint8)
        _, labels, stats, _ = cv2.connectedComponentsWithStats(regions, connectivity=neighbours)
        small = stats[:, cv2.CC_STAT_AREA] < smallest
        small[[0, labels[0, 0]]] = False
        mask = mask ^ small[labels]
    return mask[1:-1, 1:-1]
