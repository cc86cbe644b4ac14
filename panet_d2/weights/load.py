"""Putting a checkpoint's weights into a model, with every key on both sides accounted for."""

import logging
import re
from collections.abc import Iterable

from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from torch import Tensor, nn

from ..layers.level_fusion import LevelFusion
from ..modeling.families import family_of
from .checkpoint import Checkpoint, ModelCard
from .input_layer import with_input_channels
from .settings import class_names
from .timm import resnet_key

__all__ = ["load_exactly", "load_for_training"]

logger = logging.getLogger(__name__)

# Left over from pretraining, or rebuilt from the config.
_UNUSED = re.compile(
    r"^(fc1000|linear|stem\.fc|pred)\.|^pixel_(mean|std)$|cell_anchors|num_batches_tracked$"
)
_NEW_PARTS = re.compile(r"\.(pan_path|fc_branch)\.|_pooler\.gates$")
# No pretrained file holds a deformable convolution's offsets, or a transformer's pyramid.
_NEW_IN_BACKBONE = re.compile(r"_offset|\.pyramid\.")
_RESNET_STAGE = re.compile(r"\bres[2-5]\.")
_TIMM_KEY = re.compile(r"backbone\.(?:bottom_up\.)?model\.(.+)")  # With a neck, or without.
_RAMP = ".ramp.progress"


def _listed(keys: Iterable[str]) -> str:
    layers = [re.sub(r"(pan_path|fc_branch)\..*|(\.norm)?\.\w+$", r"\1", key) for key in keys]
    layers = list(dict.fromkeys(layers))
    return ", ".join(layers[:8]) + (f" and {len(layers) - 8} more" if len(layers) > 8 else "")


def _biases_before_norms(weights: dict[str, Tensor], used: set[str]) -> set[str]:
    """MSRA's ResNets have a bias in convolutions that a norm follows: ``conv1_b``, or all of them.

    Detectron and detectron2 train without those, so every published recipe does.
    """
    layers = (key.removesuffix(".norm.weight") for key in used if key.endswith(".norm.weight"))
    return {f"{layer}.bias" for layer in layers} & weights.keys()


class _Match:
    """Which of a checkpoint's tensors goes to each key of a model."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.own = {k: v for k, v in model.state_dict().items() if not k.endswith(_RAMP)}
        weights, caffe = checkpoint.weights, checkpoint.author == "Caffe2"
        weights = convert_c2_detectron_names(weights)[0] if caffe else weights
        fused = [name for name, module in model.named_modules() if isinstance(module, LevelFusion)]
        per_level = re.compile(rf"^({'|'.join(map(re.escape, fused))})\.\d+(?=\.)")
        self.found: dict[str, Tensor] = {}
        self._stock_keys: dict[str, str] = {}
        used = set()
        for key in self.own:
            stock = per_level.sub(r"\1", key)
            if source := next((name for name in self._names(key, stock) if name in weights), None):
                self.found[key] = weights[source]
                self._stock_keys[key] = key if key.endswith(source) else stock
                used.add(source)
        if caffe:
            used |= _biases_before_norms(weights, used)
        self.ramps = {key: tensor for key, tensor in weights.items() if key.endswith(_RAMP)}
        self.unused = [
            k for k in weights if k not in used and k not in self.ramps and not _UNUSED.search(k)
        ]
        # Caffe2 files have BN already folded into a scale and a shift.
        optional = ("num_batches_tracked", *(("running_mean", "running_var") if caffe else ()))
        self.missing = [k for k in self.own if k not in self.found and not k.endswith(optional)]

    def _names(self, key: str, stock: str) -> list[str]:
        names = [key, stock]
        if self.checkpoint.short_keys:
            names = [n.split(".", start)[-1] for n in names for start in range(n.count("."))]
            if of_timm := _TIMM_KEY.fullmatch(key):
                names += [f"bottom_up.model.{of_timm[1]}", resnet_key(of_timm[1]) or key]
        return names

    def resized(self) -> list[str]:
        return [key for key, tensor in self.found.items() if tensor.shape != self.own[key].shape]

    def refuse(self, missing: list[str], unused: list[str], resized: list[str]) -> None:
        problems = {
            "Not in the checkpoint": missing,
            "Not in the model": unused,
            "Of another shape": resized,
        }
        lines = "".join(
            f"\n  {problem}: {_listed(keys)}" for problem, keys in problems.items() if keys
        )
        if lines:
            raise ValueError(
                f"{self.checkpoint.path} does not fit the model of this config.{lines}"
            )

    def apply(self) -> None:
        # Under the stock keys, by which PANet's parts know that the weights are from before them.
        state = {self._stock_keys[key]: tensor for key, tensor in self.found.items()}
        self.model.load_state_dict(state | self.ramps, strict=False)


def load_exactly(model: nn.Module, checkpoint: Checkpoint) -> None:
    """For evaluating and resuming: the model must compute just what the checkpoint's did."""
    match = _Match(model, checkpoint)
    match.refuse(
        [key for key in match.missing if not _NEW_PARTS.search(key)], match.unused, match.resized()
    )
    match.apply()
    idle = [
        key.split(".ramp.")[0]
        for key, value in model.state_dict().items()
        if key.endswith(_RAMP) and not value[0]
    ]
    match.refuse([key for key in match.missing if not key.startswith(tuple(idle))], [], [])
    if match.missing:
        logger.warning("%s has no PANet parts, so it runs as the model that it is", checkpoint.path)


def load_for_training(
    model: nn.Module, checkpoint: Checkpoint, card: ModelCard | None = None
) -> None:
    """For a starting point: the backbone must be whole, and other layers may start fresh.

    Args:
        card: the model's. Classes that the checkpoint knows by the same name keep their rows.
    """
    match = _Match(model, checkpoint)
    pyramid = hasattr(getattr(model, "backbone", None), "bottom_up")
    backbone = "backbone.bottom_up." if pyramid else "backbone."
    _fit_first_layer(match, backbone)
    # Outside the backbone, the config decides the structure. The keys of a file with no detector
    # in it are all the backbone's, whatever they are called.
    whole_model = any(key.startswith("backbone.") for key in checkpoint.weights)
    dropped = [key for key in match.unused if whole_model and not key.startswith(backbone)]
    dropped += _of_absent_stages(match, set(match.unused) - set(dropped))
    match.refuse(
        [k for k in match.missing if k.startswith(backbone) and not _NEW_IN_BACKBONE.search(k)],
        [key for key in match.unused if key not in dropped],
        [key for key in match.resized() if key.startswith(backbone) or not whole_model],
    )
    pattern = family_of(card.cfg).per_class_layers if card else ""
    per_class = [key for key in match.found if pattern and re.search(pattern, key)]
    if card and (known := class_names(checkpoint)) and _go_by_name(checkpoint, known, card.classes):
        _keep_rows(match, per_class, known, card.classes)
    fresh = match.resized()
    for key in fresh:
        del match.found[key]
    match.apply()
    if lost := dropped + [key for key in fresh if key not in per_class]:
        logger.warning("This model has no place for some of %s: %s", checkpoint.path, _listed(lost))
    if (fresh or match.missing) and any(not key.startswith(backbone) for key in match.found):
        logger.info("These layers start fresh: %s", _listed(fresh + match.missing))


def _of_absent_stages(match: _Match, keys: set[str]) -> list[str]:
    """detectron2 builds a ResNet only as far as the last stage that something reads."""
    built = {stage for key in match.own for stage in _RESNET_STAGE.findall(key)}
    return sorted(key for key in keys if built and set(_RESNET_STAGE.findall(key)) - built)


def _go_by_name(checkpoint: Checkpoint, known: list[str], classes: list[str]) -> bool:
    """If the counts agree and the names prove nothing, rows stay in place, as in detectron2."""
    if len(known) != len(classes):
        return True
    if not checkpoint.card:  # COCO's names are a guess, and 80 is also detectron2's default.
        return known != classes and set(known) == set(classes)
    numbers = [str(index) for index in range(len(classes))]
    return known != classes and numbers not in (known, classes)


def _fit_first_layer(match: _Match, backbone: str) -> None:
    """Make the layer that reads the image take as many channels as the model's images have."""
    for key in match.resized():
        source, shape = match.found[key], match.own[key].shape
        if key.startswith(backbone) and len(shape) == 4:
            count = match.model.get_buffer("pixel_mean").numel()
            if shape == (len(source), count, *source.shape[2:]):
                match.found[key] = with_input_channels(source, count)
                logger.info("%s goes from %d channels to %d", key, source.shape[1], count)


def _keep_rows(match: _Match, keys: list[str], known: list[str], classes: list[str]) -> None:
    kept = {new: known.index(name) for new, name in enumerate(classes) if name in known}
    changed = []
    for key in keys:
        source, target = match.found[key], match.own[key].cpu().clone()
        background = int(bool(re.search(r"^cls_score|\.box_predictor\..*cls_score", key)))
        if len(source) % (len(known) + background) or len(target) % (len(classes) + background):
            continue  # One output for all classes.
        source_rows = source.unflatten(0, (len(known) + background, -1))
        rows = target.unflatten(0, (len(classes) + background, -1))
        if source_rows.shape[1:] == rows.shape[1:]:
            for new, old in (kept | ({-1: -1} if background and kept else {})).items():
                rows[new] = source_rows[old]
            match.found[key] = target
            changed.append(key)
    if len(kept) < len(classes) and changed:
        logger.info(
            "%d of the %d classes keep their weights; the others start fresh in %s",
            *(len(kept), len(classes), _listed(changed)),
        )
