"""The one way that commands write: a folder records which of its files are ours.

The record is ``FOLDER/.panet/OWNER.json``, with a digest for each file. A file that is not in it,
or that has changed since, is the user's, and is never replaced or deleted.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from .files import read_json, write_text

__all__ = ["OutputFolder", "output_file"]

_HOME = ".panet"
_GROWING = "growing"  # In place of a digest, for a file that we are still changing.
# File managers leave these in any folder that is looked at. They stay, and hinder nothing.
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\.directory|\._.*")


class OutputFolder:
    """One command's files in a folder. As a context, it locks out other processes.

    There are two ways to write. A result is built in :attr:`draft`, and :meth:`publish` puts it in
    the place of the last one. A run grows in place, and names each file to :meth:`add` first.

    Args:
        owner: each has its own record and lock, so that several commands can share a folder.
    """

    def __init__(self, path: str | Path, owner: str) -> None:
        self.path = Path(path)
        home = self.path / _HOME
        self._record, self._work = home / f"{owner}.json", home / f"{owner}.work"
        self.draft, self._retired = self._work / "new", self._work / "old"
        self._lock = FileLock(home / f"{owner}.lock", blocking=False)
        self._created: list[Path] = []
        self._keep_draft = False
        self._read()

    def _read(self) -> None:
        record = read_json(self._record) if self._record.is_file() else {"files": {}}
        try:
            self._files: dict[str, str] = dict(record["files"])
            self._leaving, self._arriving = record.get("leaving", []), record.get("arriving", [])
            for name in (*self._files, *self._leaving, *self._arriving):
                if {"", ".", ".."} & set(name.split("/")):
                    raise ValueError(f"it names {name!r}")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"The record {self._record} is damaged ({error}); choose another folder"
            ) from error

    def _write(self) -> None:
        swap = {"leaving": self._leaving, "arriving": self._arriving} if self._arriving else {}
        write_text(self._record, json.dumps({"files": self._files, **swap}, indent=0))

    def __enter__(self) -> Self:
        home = self._record.parent
        self._created = [home, *(folder for folder in home.parents if not folder.exists())]
        if any(p.exists() and not p.is_dir() for p in home.parents):
            raise ValueError(f"Cannot write in {self.path}: a file stands where a folder must")
        home.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Whoever may write in the folder needs to write here too.
            shutil.copymode(self.path, home)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise ValueError(f"Another process is writing to {self.path}") from error
        try:
            self._read()
            self._finish_swap()
            self.draft.mkdir(parents=True)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._keep_draft:
                self._finish_swap()
            if not self._record.exists():  # Nothing was written, so nothing is left behind.
                with suppress(OSError):
                    os.unlink(self._lock.lock_file)
                    for folder in self._created:
                        folder.rmdir()
        finally:
            self._lock.release()

    def entries(self) -> list[str]:
        """The files and folders, directly in this one, that the record names and that exist."""
        names = {name.split("/")[0] for name in self._files}
        return sorted(name for name in names if os.path.lexists(self.path / name))

    def files(self) -> list[Path]:
        return [self.path / name for name in self._files]

    def owns(self, name: str) -> bool:
        """Whether this file is as we wrote it."""
        path, digest = self.path / name, self._files.get(name)
        if digest is None or path.is_symlink():
            return False
        return digest == _GROWING or (path.is_file() and digest == _digest(path))

    def _strangers(self, entries: Iterable[str]) -> list[str]:
        return [
            name
            for entry in entries
            if not (self._files.get(entry) == _GROWING and self.owns(entry))
            for name in _files_of(self.path, entry)
            if not (self.owns(name) or _is_litter(name))
        ]

    def require_free(self, entries: Iterable[str]) -> None:
        """Refuse unless each of these files and folders is absent, or wholly ours."""
        if not (found := self._strangers(dict.fromkeys(entries))):
            return
        cause = "has changed since panet wrote it"
        if found[0] not in self._files:
            cause = "is not recorded as panet's own"
        more = f" ({len(found) - 1} more files are in the way)" if found[1:] else ""
        raise ValueError(
            f"{self.path / found[0]} {cause}, so it will not be replaced{more}. "
            "Move it, or choose another output"
        )

    def add(self, name: str) -> Path:
        """The path for a file or folder that we will write in place."""
        self.require_free([name])
        if self._files.get(name) != _GROWING:
            self.adopt([name])
        return self.path / name

    def adopt(self, names: Iterable[str]) -> None:
        """Take these as ours. The caller has made sure that they are."""
        self._files |= dict.fromkeys(names, _GROWING)
        self._write()

    def remove(self, name: str) -> None:
        """Delete a file or folder, if it is ours."""
        if self.owns(name):
            path = self.path / name
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
            del self._files[name]
            self._write()

    def seal(self, still_growing: Collection[str] = ()) -> None:
        """Note what the added files hold now, so that a later change to one is seen."""
        for name, digest in list(self._files.items()):
            if not os.path.lexists(self.path / name):
                del self._files[name]
            elif digest == _GROWING and name not in still_growing and (self.path / name).is_file():
                self._files[name] = _digest(self.path / name)
        self._write()

    def publish(self, *, keep: Collection[str] = ()) -> None:
        """Put the draft in the place of all that we wrote before, except the entries to ``keep``.

        The old result leaves before the new one arrives, so the two are never mixed. The swap is
        recorded first, and if a kill cuts it short, the next command here completes it.
        """
        arriving = sorted(os.listdir(self.draft))
        if not arriving:
            return
        try:
            names = [name for entry in arriving for name in _files_of(self.draft, entry)]
            with ThreadPoolExecutor(16) as threads:  # A disk takes many syncs at once.
                digests = threads.map(lambda name: _digest(self.draft / name, sync=True), names)
                files = dict(zip(names, digests, strict=True))
            replaced = {*arriving, *(entry for entry in self.entries() if entry not in keep)}
            self.require_free(sorted(replaced))  # Work takes time, and people go on using files.
            self._retired.mkdir(exist_ok=True)
            kept = {n: d for n, d in self._files.items() if n.split("/")[0] in keep}
            self._files, self._arriving = kept | files, arriving
            self._leaving = sorted(e for e in replaced if os.path.lexists(self.path / e))
            self._write()
        except (OSError, ValueError) as error:
            self._keep_draft = True
            raise ValueError(
                f"{error}. The new output is in {self.draft}, until the next run"
            ) from error
        self._finish_swap()

    def _finish_swap(self) -> None:
        self._read()
        if self._arriving:
            first = self.draft / self._arriving[0]
            if len(self._arriving) == 1 and self._leaving == self._arriving and first.is_file():
                self._retired.joinpath(first.name).touch()  # A lone file need never be absent.
                first.replace(self.path / first.name)
            for name in self._leaving:
                _move(self.path / name, self._retired / name)
            for name in self._arriving:
                _move(self.draft / name, self.path / name)
            for entry in self._leaving:
                for name in filter(_is_litter, _files_of(self._retired, entry)):
                    _move(self._retired / name, self.path / name)
            self._leaving, self._arriving = [], []
            self._write()
        if self._work.exists():
            shutil.rmtree(self._work)


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """A draft to write, which replaces ``path`` if the block ends well and has written it."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file to write")
    with OutputFolder(path.parent, f"file-{path.name}") as folder:
        folder.require_free([path.name])
        yield folder.draft / path.name
        folder.publish()


def _digest(path: Path, *, sync: bool = False) -> str:
    if sync:
        with path.open("ab") as written:
            os.fsync(written.fileno())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _files_of(root: Path, entry: str) -> Iterator[str]:
    """The entry, or if it is a folder, the files in it at any depth. A link counts as a file."""
    path = root / entry
    if path.is_dir() and not path.is_symlink():
        for child in sorted(os.listdir(path)):
            yield from _files_of(root, f"{entry}/{child}")
    elif os.path.lexists(path):
        yield entry


def _is_litter(name: str) -> bool:
    return "/" in name and bool(_LITTER.fullmatch(name.rpartition("/")[2]))


def _move(source: Path, target: Path) -> None:
    """Nothing happens if the move was made already."""
    if os.path.lexists(source) and not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
