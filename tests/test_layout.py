import ast
import subprocess
import sys

from helpers import ENVIRONMENT, PANET, ROOT

import panet_d2

ROWS = ["choices", "files", "unpickling", "text", "progress", "compat", "messages", "signals"]
ROWS += ["output_folder", "config"]
ROWS += ["layers", "masks", "modeling", "fast", "data", "weights", "labelling"]
ROWS += ["inference", "prediction"]
ROWS += ["evaluation", "plan", "training", "exporting", "bench", "comparison", "checking", "cli"]


def test_imports_run_one_way():
    for path in (ROOT / "panet_d2").rglob("*.py"):
        parts = path.relative_to(ROOT / "panet_d2").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            leaves_row = isinstance(node, ast.ImportFrom) and node.level == len(parts)
            if leaves_row and parts != ("__init__",):
                assert ROWS.index(node.module.split(".")[0]) <= ROWS.index(parts[0]), path


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", *PANET[1:], "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=ENVIRONMENT)
    assert "--data" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys, panet_d2; {code}; print(*sys.modules)"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=ENVIRONMENT)
    return set(done.stdout.split())


def test_importing_loads_the_models_and_no_verb():
    loaded = loaded_by("pass")
    # The second registers the hub's names, which the stock trainer needs for our configs.
    assert {"panet_d2.modeling", "panet_d2.weights.timm"} <= loaded
    assert not loaded & {"panet_d2.data", "panet_d2.inference", "panet_d2.training"}


def test_predicting_loads_nothing_that_only_training_and_scoring_need():
    loaded = loaded_by("panet_d2.predict; panet_d2.inference.overlay._font(9)")
    assert not loaded & {"matplotlib", "jinja2", "faster_coco_eval", "panet_d2.training"}


def test_every_public_name_is_listed_and_is_what_it_says():
    assert set(panet_d2.__all__) <= set(dir(panet_d2))
    for name in set(panet_d2.__all__) - {"__version__"}:
        assert getattr(panet_d2, name).__name__ == name
    assert not hasattr(panet_d2, "no_such_name")


def test_missing_detectron2_says_how_to_get_it():
    code = "import sys; sys.modules['detectron2'] = None; import panet_d2"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=ENVIRONMENT
    )
    assert "conda-forge detectron2" in done.stderr


def test_families_do_not_import_each_other():
    families = {"panet", "solo", "stlnet", "rcnn"}
    for path in (p for name in families for p in (ROOT / "panet_d2/modeling" / name).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                assert node.module.split(".")[0] not in families, path
