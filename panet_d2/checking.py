"""``panet_d2.check``, which ``panet check`` calls."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from PIL import Image

from .data.check import summarize
from .data.formats import read_dataset
from .inference.overlay import sample_sheet
from .messages import on_screen
from .output_folder import output_file

__all__ = ["check"]

logger = logging.getLogger(__name__)


def check(
    data: str | os.PathLike,
    *,
    masks: str | os.PathLike = "",
    skip_bad_images: bool = False,
    sheet: str | os.PathLike | None = None,
) -> dict[str, Any]:
    """Report on a dataset. The arguments are the options of ``panet check``.

    >>> panet_d2.check("my_data")["usable"]

    Returns:
        Its counts and sizes, its ``findings``, and whether it is ``usable``.
    """
    with on_screen(), output_file(Path(sheet)) if sheet else nullcontext() as draft:
        dataset = read_dataset(os.fspath(data), os.fspath(masks), skip_bad_images=skip_bad_images)
        # Bad images do not stop the others from being drawn.
        sound = all(f.severity != "fault" or f.skippable for f in dataset.findings)
        good = [record for record in dataset.records if not record.get("bad")]
        if draft and sound and good:
            Image.fromarray(sample_sheet(dataset.with_records(good))[..., ::-1]).save(draft)
        elif draft:
            logger.warning("%s was not drawn, since the data has faults", sheet)
        return summarize(dataset)
