"""The seconds that each command takes, start-up included, on small images and on large ones."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from panet_d2.data.synthetic import generate_shapes

IMAGES, STEPS = 12, 40
SIZES = (240, 320), (3000, 4000)


def commands(data: Path, folder: Path) -> dict[str, list[object]]:
    run, short = folder / "run", ["--config", "quick/panet", "SOLVER.MAX_ITER", STEPS]
    return {
        "check": [data],
        "train": ["--data", data, "--val", data, "--output", run, *short],
        "eval": [run, "--data", data],
        "predict": [run, data, "--output", folder / "predicted"],
        "export": [run, "--output", folder / "model.onnx"],
        "compare": [run, folder / "predicted/predictions.json", "--val", data, "--output", folder],
    }


def seconds(*words: object) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "panet_cli", *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


if __name__ == "__main__":
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            data = generate_shapes(Path(scratch, "data"), IMAGES, size=size, most=12)
            timed = {v: seconds(v, *words) for v, words in commands(data, Path(scratch)).items()}
            row = {"size": "{1}×{0}".format(*size), **timed}
            print(tabulate([row], "keys", floatfmt=".1f"), flush=True)
