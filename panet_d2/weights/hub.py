"""Models on the Hugging Face hub. What has been fetched once is found without a connection."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

__all__ = ["HubRepository", "hub_checkpoint", "hub_errors"]

_NAME = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_RUN_FILES = ("model_best.pth", "model_final.pth")


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Whatever keeps this block from fetching ``name`` becomes an error that says what to do."""
    try:
        yield
    except Exception as error:  # The client raises its HTTP library's errors and its own.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"Cannot fetch {name} from the Hugging Face hub ({cause}). Check the name and the "
            "connection, or name a local file instead; a private model needs `hf auth login`"
        ) from error


class HubRepository:
    """The files of ``owner/name``, at a branch, a tag or a commit."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        import huggingface_hub as hub

        self.name, self._revision = name, revision
        with hub_errors(self.name):
            try:
                self.files: list[str] = hub.list_repo_files(name, revision=revision)
            except Exception:
                if not (cached := self._cached_files()):
                    raise
                self.files = cached

    def _cached_files(self) -> list[str]:
        from huggingface_hub import constants, scan_cache_dir

        with suppress(Exception):  # There may be no cache at all.
            for repository in scan_cache_dir(constants.HF_HUB_CACHE).repos:
                if (repository.repo_type, repository.repo_id) == ("model", self.name):
                    wanted = self._revision or "main"
                    (found,) = (
                        r for r in repository.revisions if wanted in (*r.refs, r.commit_hash)
                    )
                    return [
                        f.file_path.relative_to(found.snapshot_path).as_posix() for f in found.files
                    ]
        return []

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        with hub_errors(self.name):
            return Path(hf_hub_download(self.name, file, revision=self._revision))


def hub_checkpoint(name: str) -> Path:
    """The file for ``hf://owner/name``, which may go on with ``@revision`` and ``/path``.

    Of a run folder, only the best checkpoint is fetched.
    """
    if not (match := _NAME.fullmatch(name)):
        raise ValueError(f"{name} is not of the form hf://owner/name")
    repository, inner = HubRepository(match[1], match[2]), PurePosixPath(match[3] or "")
    checkpoints = [
        file
        for file in repository.files
        if file.endswith((".pth", ".pkl")) and PurePosixPath(file).is_relative_to(inner)
    ]
    likely = [str(inner), *(str(inner / file) for file in _RUN_FILES)]
    found = [file for file in likely if file in repository.files][:1] or checkpoints
    if not found:
        raise ValueError(
            f"{name} holds no .pth or .pkl checkpoint. Weights for a backbone must be timm's, as "
            "in hf://timm/resnet50.tv_in1k"
        )
    if found[1:]:
        raise ValueError(f"{name} holds several checkpoints; add /FILE for one of {found[:10]}")
    # The stock trainer's checkpoints do not say what model they are, but this file does.
    if (config := str(PurePosixPath(found[0]).with_name("config.yaml"))) in repository.files:
        repository.fetch(config)
    return repository.fetch(found[0])
