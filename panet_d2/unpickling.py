"""Reading a pickle of numpy arrays without running any code that it names.

Even numpy's own functions are not handed to the pickle, since they can be made to read bytes as
pointers. Stand-ins collect what it says, and arrays of plain numbers are built from that.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np

__all__ = ["HoldsCode", "load_plain_pickle"]

_DEEPEST = 3


class HoldsCode(Exception):
    """A file names a class or a function that is not known to be plain data."""


class _Inert:
    """Takes whatever a pickle gives to an object, and does nothing with it."""

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _Dtype(_Inert):
    pass


class _Array(_Inert):
    pass


def _numbers(data: Any, dtype: _Dtype, shape: Any, order: str = "C", *_: Any) -> Any:
    """An array; or for anything but numbers, an inert object."""
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not (isinstance(code, str) and code[:1] in "biuf" and code[1:].isdecimal()):
        return _Inert()
    data = data.encode("latin1") if isinstance(data, str) else data  # as Python 2 wrote bytes
    values = np.frombuffer(data, np.dtype(code).newbyteorder(byte_order))
    return values.reshape(shape, order="F" if order == "F" else "C").astype(code)


def _later(data: Any, dtype: _Dtype, shape: Any, order: str = "C", *_: Any) -> _Array:
    """The pickle must not get hold of a real array, whose state it could then set."""
    array = _Array()
    array.state = (shape, dtype, order == "F", data)
    return array


def _latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


# numpy 2 moved the functions that rebuild its values, and files name them as their numpy did.
_STAND_INS: dict[str, Any] = {
    f"numpy.{core}.{name}": stand_in
    for core in ("core", "_core")
    for name, stand_in in {
        "multiarray._reconstruct": _Array,
        "multiarray.scalar": lambda dtype, data: _later(data, dtype, None),
        "numeric._frombuffer": _later,
    }.items()
}
_STAND_INS |= {"numpy.ndarray": _Inert, "numpy.dtype": _Dtype, "_codecs.encode": _latin1}
_STAND_INS |= {"collections.OrderedDict": OrderedDict}


class _Unpickler(pickle.Unpickler):
    skip_unknown = False

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS and not self.skip_unknown:
            raise HoldsCode(f"{module}.{name}")
        return _STAND_INS.get(f"{module}.{name}", _Inert)


def load_plain_pickle(file: IO[bytes], *, skip_unknown: bool = False) -> Any:
    """A pickle's dicts, with the arrays and numpy numbers that lie directly in them.

    Args:
        skip_unknown: an object of any other class becomes an inert one, instead of an error.
    """
    unpickler = _Unpickler(file, encoding="latin1")
    unpickler.skip_unknown = skip_unknown
    return _built(unpickler.load(), {}, _DEEPEST)


def _built(value: Any, done: dict[int, Any], depth: int) -> Any:
    """``done`` keeps a value that the pickle refers to many times from being built as often."""
    if id(value) in done:
        return done[id(value)]
    built = value
    if isinstance(value, _Array):
        shape, dtype, fortran, data = value.state[-4:]
        if isinstance(data, list) and shape == () and depth:  # How np.save wraps a dict.
            built = _built(data[0], done, depth - 1)
        else:
            built = _numbers(data, dtype, shape or (), "F" if fortran else "C")
            built = built[()] if shape is None and isinstance(built, np.ndarray) else built
    elif isinstance(value, dict) and depth:
        built = {key: _built(item, done, depth - 1) for key, item in value.items()}
    done[id(value)] = built
    return built
