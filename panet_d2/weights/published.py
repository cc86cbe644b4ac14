"""Other people's trained models, which are fetched by a short name."""

import hashlib
import http.client
import logging
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ..files import atomic_write, cache_folder
from ..progress import progress_bar

__all__ = ["PUBLISHED", "PublishedModel"]

logger = logging.getLogger(__name__)

_TIMEOUT = 30  # seconds of silence
_BLOCK = 2**20


@dataclass(frozen=True)
class PublishedModel:
    url: str
    size: int
    sha256: str
    credit: str  # whose it is, and its licence

    def fetch(self) -> Path:
        """Its file in the cache, which is checked every time and downloaded if it is wrong."""
        path = cache_folder("weights") / self.url.rpartition("/")[2]
        if not self._is_at(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not self._is_at(path):  # Another process may have been downloading it.
                    self._download(path)
        return path

    def _is_at(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

    def _download(self, path: Path) -> None:
        logger.info("Downloading %s (%d MB) to %s", self.url, round(self.size / 1e6), path.parent)
        digest, options = hashlib.sha256(), {"total": self.size, "unit": "B", "unit_scale": True}
        try:
            with (
                urllib.request.urlopen(self.url, timeout=_TIMEOUT) as response,
                atomic_write(path) as file,
                progress_bar(None, "downloading", **options) as bar,
            ):
                while file.tell() <= self.size and (block := response.read(_BLOCK)):
                    file.write(block)
                    digest.update(block)
                    bar.update(len(block))
                if file.tell() < self.size:
                    raise OSError(f"it ended after {file.tell():,} of {self.size:,} bytes")
                if digest.hexdigest() != self.sha256:
                    raise OSError(
                        f"its SHA-256 checksum is not the published file's, {self.sha256}"
                    )
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(
                f"Cannot download {self.url}: {error}. Try again, or get the file in another way "
                f"and save it as {path}"
            ) from error


PUBLISHED = {
    # The zoo itself gives only the start of the MD5, in the file's name. This SHA-256 is the one
    # that two unrelated public projects pin for the same address and size.
    "coco": PublishedModel(
        "https://dl.fbaipublicfiles.com/detectron2/COCO-InstanceSegmentation/"
        "mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl",
        177_841_981,
        "9a737e290372f1f70994ebcbd89d8004dbb3ae30a605fd915a190fa4a782dd66",
        "Mask R-CNN R50-FPN 3x from detectron2's model zoo, which Facebook AI Research trained on "
        "COCO. It is not a PANet, and its weights are licensed under CC BY-SA 3.0",
    )
}
