"""Reading the files that weights come in, without running any code of theirs."""

import argparse
import pickle
import re
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from ..unpickling import HoldsCode, load_plain_pickle

__all__ = ["HoldsCode", "read_plain_data"]

# numpy 2 moved the functions that rebuild its values, and files name them as their numpy did.
_NUMPY: dict[str, Any] = {
    f"numpy.{core}.{name}": value.__reduce_ex__(protocol)[0]
    for core in ("core", "_core")
    for name, value, protocol in (
        ("multiarray.scalar", np.float64(0), 2),
        ("multiarray._reconstruct", np.zeros(1), 2),
        ("numeric._frombuffer", np.zeros(1), 5),
    )
} | {"numpy.ndarray": np.ndarray, "numpy.dtype": np.dtype}
# What training scripts leave beside the weights: a best score, and their own arguments.
_BESIDE_WEIGHTS: list[Any] = [
    *((function, name) for name, function in _NUMPY.items()),
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?U"},
    argparse.Namespace,
    PosixPath,
]


def read_plain_data(path: str) -> Any:
    """The content of a safetensors file, a model-zoo pickle or a PyTorch file."""
    if path.endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    if path.endswith(".pkl"):
        with open(path, "rb") as file:
            content = load_plain_pickle(file)
        if "model" in content and "__author__" in content:
            return content
        blobs = content.get("blobs", content)
        blobs = {key: value for key, value in blobs.items() if not key.endswith("_momentum")}
        return {"model": blobs, "__author__": "Caffe2", "matching_heuristics": True}
    try:
        with torch.serialization.safe_globals(_BESIDE_WEIGHTS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        # PyTorch's own message is a page long, and advises turning the protection off.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise HoldsCode(refused[1]) from error
        raise ValueError("PyTorch cannot read it as plain data") from error
