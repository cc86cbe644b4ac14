"""Files of a model on the Hugging Face hub."""

from pathlib import Path

__all__ = ["hub_files"]


def hub_files(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder, in the hub's cache, that holds those of a model's files that match a pattern."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The client's errors depend on the HTTP library of its version.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"Cannot fetch {repository} from the Hugging Face hub ({cause}). Check the name; a "
            "private model needs `hf auth login`"
        ) from error
