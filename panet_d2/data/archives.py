"""A dataset in a zip file, which is unpacked once into the cache folder."""

import hashlib
import lzma
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from ..files import cache_folder
from ..progress import progress_bar

__all__ = ["is_zip", "opened_zip", "unpack"]

# Images hardly shrink, so a zip that grows by more than this is no dataset. A small one may.
_MOST_GROWTH = 100
_ALWAYS_ALLOWED = 2**30
_MOST_FILES = 2_000_000
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)

Members = dict[str, zipfile.ZipInfo]


def is_zip(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) in (b"PK\3\4", b"PK\5\6")
    except OSError:
        return False


@contextmanager
def opened_zip(path: Path) -> Iterator[tuple[zipfile.ZipFile, Members]]:
    """The archive and its files by name, if it is safe to unpack. Damage becomes a ValueError."""
    try:
        try:  # macOS writes UTF-8 names without the flag that says so.
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(path)
        with archive:
            yield archive, _safe_members(archive, path)
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged, or of a kind that cannot be read: {error}") from error


def _safe_members(archive: zipfile.ZipFile, path: Path) -> Members:
    members: Members = {}
    for member in archive.infolist():
        name = PureWindowsPath(member.filename)  # It takes both kinds of slash.
        if member.filename.endswith(("/", "\\")):
            continue
        if name.anchor or ".." in name.parts or not name.parts:
            raise ValueError(f"{path} has a file that would lie outside it: {member.filename}")
        # Folders are read without their hidden files, too.
        if any(part.startswith(".") or part == "__MACOSX" for part in name.parts):
            continue
        if stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"{path} holds a link, {member.filename}; unpack it yourself")
        if member.flag_bits & 1:
            raise ValueError(f"{path} needs a password; unpack it yourself")
        if members.setdefault(name.as_posix(), member) is not member:
            raise ValueError(f"{path} holds two files named {member.filename}")
    # zipfile never gives more of a file than the size that is stated here.
    size = sum(member.file_size for member in members.values())
    limit = max(_ALWAYS_ALLOWED, _MOST_GROWTH * path.stat().st_size)
    if size > limit or len(members) > _MOST_FILES:
        raise ValueError(
            f"{path} would unpack to {size / 2**30:.1f} GiB in {len(members):,} files, which is "
            "out of all proportion. If you trust it, unpack it yourself"
        )
    return members


def unpack(path: Path) -> Path:
    """The folder that stands for a zip. Its path depends on the zip's name and content alone.

    Whatever is missing from it is unpacked again, so the cache may be emptied at any time.
    """
    with opened_zip(path) as (archive, members):
        listing = sorted((name, m.file_size, m.CRC) for name, m in members.items())
        home = cache_folder("archives") / hashlib.sha256(ascii(listing).encode()).hexdigest()[:32]
        # Readers look in the folder above a dataset too, so that holds nothing else.
        folder = home / hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8] / _stem(path)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):
            missing = {n: m for n, m in members.items() if _size(folder / n) != m.file_size}
            _extract(archive, missing, folder, home / ".partial")
    tops = {name.partition("/")[0] for name in members}
    only = folder / tops.pop() if len(tops) == 1 else folder
    return only if only.is_dir() else folder


def _stem(path: Path) -> str:
    return path.stem.lstrip(".") or "archive"


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def _extract(archive: zipfile.ZipFile, members: Members, folder: Path, partial: Path) -> None:
    size, free = sum(m.file_size for m in members.values()), shutil.disk_usage(folder).free
    if size > free:
        raise ValueError(
            f"{archive.filename} needs {size / 2**30:.1f} GiB in {cache_folder('archives')}, where "
            f"{free / 2**30:.1f} are free. Unpack it yourself, or set XDG_CACHE_HOME"
        )
    try:
        for name, member in progress_bar(members.items(), "unpacking", unit="file"):
            with archive.open(member) as source, partial.open("wb") as target:
                shutil.copyfileobj(source, target)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            partial.replace(folder / name)
    except OSError as error:
        raise ValueError(f"Cannot unpack {archive.filename}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)
