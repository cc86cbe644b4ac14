import pytest
import torch

from panet_d2 import load_config
from panet_d2.weights.checkpoint import read_checkpoint

ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{{', '.join(f'k{k}: *a{n}' for k in range(9))}}}\n" for n in range(12)
)
BAD = {
    "aliases expanded": ALIASES,
    "contains itself": "MODEL: &a {RPN: *a}",
    "nested": "SEED: " + "[" * 5000 + "]" * 5000,
    "could run code": "SEED: !!python/object/apply:os.getpid []",
    "not a YAML config": "- SEED",
    "SEED takes": "SEED: '{[1]: 2}'",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_config_is_refused_in_a_file_a_base_and_a_checkpoint(message, tmp_path):
    (tmp_path / "base.yaml").write_text(BAD[message])
    (tmp_path / "child.yaml").write_text("_BASE_: base.yaml")
    card = {"format_version": 1, "config": BAD[message]}
    torch.save({"model": {"a": torch.ones(1)}, "panet_d2": card}, tmp_path / "model.pth")
    for read, name in (
        (load_config, "base.yaml"),
        (load_config, "child.yaml"),
        (read_checkpoint, "model.pth"),
    ):
        with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
            read(tmp_path / name)


def test_ordinary_aliases_still_load(tmp_path):
    (tmp_path / "a.yaml").write_text("DATASETS: {TRAIN: &both [mine], TEST: *both}")
    assert load_config(tmp_path / "a.yaml").DATASETS.TEST == ("mine",)
