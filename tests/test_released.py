"""What 0.1.0 offered still works. Commit 29654a2 wrote the reference files."""

import json
import shlex
import tarfile

import pytest
from helpers import ROOT

import panet_cli
import panet_d2
from panet_d2.config import default_config, shipped_configs
from panet_d2.config.node import same

RELEASE = json.loads((ROOT / "tests/reference/release_0.1.0.json").read_text())


def test_its_names_configs_and_keys_are_there():
    cfg = default_config()
    assert set(RELEASE["names"]) <= set(panet_d2.__all__)
    assert set(RELEASE["configs"]) <= set(shipped_configs())
    assert [key for key, value in RELEASE["keys"].items() if not same(cfg.value(key), value)] == []


def test_its_commands_and_options_are_taken(panet, capsys):
    for command in RELEASE["commands"]:
        panet_cli._parser().parse_args(panet_cli._split_settings(shlex.split(command))[0])
    for verb, options in RELEASE["options"].items():
        with pytest.raises(SystemExit):
            panet(verb, "--help")
        assert set(options) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_its_run_has_the_scores_that_it_had(panet, tmp_path):
    with tarfile.open(ROOT / "tests/reference/format_1_scores.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    then = json.loads((tmp_path / "run/results.json").read_text())
    done = panet(
        "eval", tmp_path / "run", "--data", tmp_path / "data", "--json", "MODEL.DEVICE", "cpu"
    )
    for task, scores in then.items():
        assert scores["AP"] > 20 and json.loads(done.out)[task] == pytest.approx(scores, abs=0.01)
