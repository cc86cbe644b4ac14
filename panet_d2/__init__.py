"""PANet for detectron2. Importing this package registers its components, and nothing more."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

if find_spec("detectron2") is None:
    raise ImportError(
        "panet_d2 needs detectron2, which is not on PyPI. Install it with "
        "`conda install -c conda-forge detectron2`, or from source with `pip install "
        "--no-build-isolation git+https://github.com/facebookresearch/detectron2.git`. "
        "In a checkout of panet_d2, `make env` builds a whole environment."
    )
if not getattr(find_spec("cv2"), "origin", None):  # An uninstalled one can leave an empty folder.
    raise ImportError(
        "panet_d2 needs OpenCV, and leaves the choice of its build to you. Install one, with "
        "`pip install opencv-contrib-python-headless` or `conda install -c conda-forge py-opencv`."
    )
if not hasattr(torch.jit, "script"):
    raise ImportError(
        f"detectron2 needs torch.jit.script, which PyTorch {torch.__version__} no longer has. "
        "Install an earlier one with `pip install 'torch<2.16'`, and build detectron2 against it."
    )

from panet_cli import __version__

from .config import add_keys, add_panet_config, load_config
from .modeling import PAFPN, TextureBranch, add_adaptive_pooling, upgrade_config, upgrade_model
from .modeling.families import Family, register_family
from .weights import timm as _timm  # noqa: F401 (It lets detectron2's checkpointer load hub names.)

if TYPE_CHECKING:
    from .checking import check
    from .comparison.compare import compare
    from .data.formats import read_dataset
    from .data.splits import register_dataset
    from .data.writers import write_dataset
    from .evaluation.evaluate import evaluate
    from .exporting.export import export
    from .fast import accelerate
    from .inference.predictor import Predictor
    from .labelling.from_boxes import label_dataset
    from .prediction.predict import predict
    from .training.staged import StagedTrainer
    from .training.train import train
    from .training.trainer import PANetTrainer

# These are imported on first use, so that a program holds only the code that it runs.
_MODULES = {
    "check": ".checking",
    "compare": ".comparison.compare",
    "read_dataset": ".data.formats",
    "register_dataset": ".data.splits",
    "write_dataset": ".data.writers",
    "evaluate": ".evaluation.evaluate",
    "export": ".exporting.export",
    "accelerate": ".fast",
    "Predictor": ".inference.predictor",
    "label_dataset": ".labelling.from_boxes",
    "predict": ".prediction.predict",
    "StagedTrainer": ".training.staged",
    "train": ".training.train",
    "PANetTrainer": ".training.trainer",
}

__all__ = [
    "PAFPN",
    "Family",
    "PANetTrainer",
    "Predictor",
    "StagedTrainer",
    "TextureBranch",
    "__version__",
    "accelerate",
    "add_adaptive_pooling",
    "add_keys",
    "add_panet_config",
    "check",
    "compare",
    "evaluate",
    "export",
    "label_dataset",
    "load_config",
    "predict",
    "read_dataset",
    "register_dataset",
    "register_family",
    "train",
    "upgrade_config",
    "upgrade_model",
    "write_dataset",
]


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one that this finds.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
