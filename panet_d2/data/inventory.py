"""The account of one reading: each file given is either used or counted in a finding."""

from collections.abc import Iterable
from pathlib import Path

from .dataset import Finding, Severity
from .images import is_image, list_files
from .partition import Partition

__all__ = ["TEST_IMAGES", "Inventory"]

TEST_IMAGES = "The test set was left out; to score it, name its own folder, file or list"
_EXAMPLES = 5
_EXAMPLE_LENGTH = 500


class Inventory:
    """Readers say which files they use. ``close`` reports the rest, whatever the format."""

    def __init__(self, *, skip_bad_images: bool = False) -> None:
        self.skip_bad_images = skip_bad_images
        self.partition = Partition()
        self._findings: dict[str, Finding] = {}
        self._given: dict[str, Finding | None] = {}  # With the finding that names each, if any.
        self._used: set[str] = set()

    def list_files(self, folder: Path, *, splits: bool = False) -> list[Path]:
        """The files at any depth, which must now be accounted for.

        Args:
            splits: this is the dataset's own folder, so the folders in it may be named for splits.
        """
        files = list_files(folder)
        if splits:
            self.partition = Partition(folder, files)
            self.use(*self.partition.lists)
        self.expect(files)
        return files

    def expect(self, files: Iterable[str | Path]) -> None:
        for file in files:
            self._given.setdefault(str(file), None)

    def use(self, *files: str | Path) -> None:
        self._used.update(map(str, files))

    def report(
        self,
        severity: Severity,
        message: str,
        where: str | Path,
        *,
        files: Iterable[str | Path] = (),
        objects: int = 0,
    ) -> Finding:
        """``where`` is a place in the user's files; ``files`` and ``objects`` are left out."""
        finding = self._findings.get(message)
        if finding is None:
            finding = self._findings[message] = Finding(severity, message)
        finding.count += 1
        finding.objects_left_out += objects
        if len(finding.examples) < _EXAMPLES:
            finding.examples.append(_shortened(str(where)))
        for file in map(str, files):
            self._used.discard(file)
            if file in self._given:
                self._given[file] = finding
        return finding

    def close(self) -> list[Finding]:
        for file, finding in self._given.items():
            if file not in self._used:
                (finding or self.report("note", self._why_unused(file), file)).files_left_out += 1
        return list(self._findings.values())

    def _why_unused(self, file: str) -> str:
        if self.partition.split_of(file) == "test":
            return TEST_IMAGES
        if is_image(Path(file)):
            return "Images that no labels belong to were left out"
        return "Other files were not read"


def _shortened(text: str) -> str:
    half = _EXAMPLE_LENGTH // 2
    return text if len(text) <= _EXAMPLE_LENGTH else f"{text[:half]} … {text[-half:]}"
