"""PANet for detectron2. Importing this package registers its components, and nothing more."""

from importlib.util import find_spec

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

from .config import add_panet_config, load_config
from .data.formats import read_dataset
from .data.splits import register_dataset
from .fast import accelerate
from .inference.predictor import Predictor
from .modeling import PAFPN, TextureBranch, add_adaptive_pooling, upgrade_config, upgrade_model
from .training.staged import StagedTrainer
from .training.trainer import PANetTrainer

__version__ = "0.2.0"

__all__ = [
    "PAFPN",
    "PANetTrainer",
    "Predictor",
    "StagedTrainer",
    "TextureBranch",
    "accelerate",
    "add_adaptive_pooling",
    "add_panet_config",
    "load_config",
    "read_dataset",
    "register_dataset",
    "upgrade_config",
    "upgrade_model",
]
