import os
import shutil
from types import SimpleNamespace

# Mirrors of the hub ask for a timeout of decades, on which httpcore2 overflows now and then.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import pytest
import torch
from detectron2.engine import default_argument_parser
from helpers import TINY, child_config, pairs

import panet_cli
from panet_d2.cli import console, train_net
from panet_d2.data.synthetic import generate_shapes

# The comparisons are between float32 paths, which TF32 would blur.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_proposal_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Four generated images. Read-only: use ``data`` to change them."""
    return generate_shapes(tmp_path_factory.mktemp("shapes") / "set", 4, size=(96, 128), most=3)


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture(scope="session")
def config_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(child_config({k: v for k, v in TINY.items() if "NUM_CLASSES" not in k}))
    return path


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A run that has overfitted ``shapes``."""
    run = tmp_path_factory.mktemp("trained") / "run"
    settings = TINY | {
        "SOLVER.MAX_ITER": 400,
        "SOLVER.WARMUP_ITERS": 10,
        "INPUT.RANDOM_FLIP": "none",
    }
    arguments = ["--data", shapes, "--val", shapes, "--config", "quick/panet", "--output", run]
    assert panet_cli.main(["train", *map(str, arguments), *pairs(settings)]) == 0
    return run


def _outcome(status, capsys):
    out, err = capsys.readouterr()
    return SimpleNamespace(status=status, out=out, err=err)


@pytest.fixture
def panet(capsys):
    """Runs the command in this process."""
    return lambda *words: _outcome(panet_cli.main([str(word) for word in words]), capsys)


@pytest.fixture
def script(capsys):
    """Runs what train_net.py runs, in this process."""

    def run(*words):
        arguments = default_argument_parser().parse_args([str(word) for word in words])
        return _outcome(console.run(lambda: train_net.run(arguments)), capsys)

    return run


@pytest.fixture(params=["panet", "train_net"])
def train(request, panet, script, config_file, tmp_path):
    """Trains the tiny model through each of the two interfaces."""

    def run(data, settings=None, *, val=None, resume=False, config=config_file):
        flags, words = ["--resume"] * resume, pairs(settings or {})
        if request.param == "panet":
            flags += ["--data", data, "--val", val or data, "--output", run.folder]
            return panet("train", "--config", config, *flags, *words)
        words += ["DATASETS.TRAIN", data, "DATASETS.TEST", val or data, "OUTPUT_DIR", run.folder]
        return script("--config-file", config, *flags, *words)

    run.folder = tmp_path / "run"
    return run
