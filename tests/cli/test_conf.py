"""The configs in conf/."""

import argparse
import json
import re
import shutil
from dataclasses import MISSING, asdict, fields
from unittest.mock import Mock

import pytest
import yaml

from engine import BeamSettings
from engine.cli import app
from engine.search.settings import check_unresolved
from engine.training.settings import SHAPES, DataSettings, Recipe, Schedule
from examples import dialogue
from tests.support.helpers import ROOT

COMMANDS = {
    "beam": ["evaluate", "translate"],
    "sweep": ["evaluate"],
    "data": ["train"],
    "model": ["train"],
    "recipe": ["train"],
    "logger": ["train", "evaluate"],
}
OPTIONS = [(path.parent.name, path.stem) for path in sorted((ROOT / "conf").glob("*/*.yaml"))]


def composed(cli, name, *overrides):
    done = cli(name, *overrides, "--cfg", "job", "--resolve")
    assert done.code == 0, done.err
    return yaml.safe_load(done.out)


@pytest.mark.parametrize(("group", "option"), OPTIONS)
def test_every_config_composes_to_valid_settings(cli, group, option):
    for name in COMMANDS[group]:
        needed = {"files": ["data.dir=corpus"], "pretrained": ["checkpoint=x"], "finetune": ["checkpoint=x"]}
        values = composed(cli, name, f"{group}={option}", *needed.get(option, []))
        if name == "train":
            assert asdict(Recipe.from_dict(values))["model"] == values["model"]
        else:
            check_unresolved(values["beam"])
            assert list(values["beam"]) == [field.name for field in fields(BeamSettings) if field.name != "terms"]


def test_the_groups_show_every_key_and_repeat_no_default(cli):
    beam = yaml.safe_load((ROOT / "conf/beam/default.yaml").read_text())
    assert beam == {field.name: None for field in fields(BeamSettings) if field.name != "terms"}
    for name, shape in SHAPES.items():
        shown = yaml.safe_load((ROOT / f"conf/model/{name}.yaml").read_text())
        del shown["defaults"]
        assert composed(cli, "train", f"model={name}")["model"] == asdict(shape(**shown))
    keys = [field for settings in (DataSettings, Schedule, *SHAPES.values()) for field in fields(settings)]
    assert {field.name for field in keys if field.default is not MISSING} == {"architecture"}


def test_the_dialogue_example_trains_the_recipe_in_conf(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.training.run.make_trainer", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        dialogue.main(tmp_path / "new")
    stored = json.loads((tmp_path / "new/forward/training.json").read_text())["recipe"]
    assert stored.items() <= composed(cli, "train", "data=dialogue").items()


@pytest.mark.parametrize(
    ("file", "command", "key", "value"),
    [
        ("beam/default", ["translate"], "beam.B", 7),
        ("beam/default", ["evaluate", "beam=greedy"], "beam.alpha", 0.25),
        ("model/gru", ["train"], "model.width", 48),
        ("model/transformer", ["train", "recipe=gpu"], "model.heads", 8),
        ("data/toy", ["train"], "train.epochs", 9),
        ("train", ["train", "data=files"], "train.warmup", 0.5),
    ],
)
def test_editing_a_value_takes_effect(cli, tmp_path, monkeypatch, file, command, key, value):
    monkeypatch.setattr(app, "CONF", shutil.copytree(app.CONF, tmp_path / "conf"))
    path, (section, name) = app.CONF / f"{file}.yaml", key.split(".")
    path.write_text(re.sub(rf"(?m)^( *{name}): \S+", rf"\1: {value}", path.read_text()))
    assert composed(cli, *command)[section][name] == value


@pytest.mark.parametrize("name", ["train", "evaluate", "translate"])
def test_help_works_where_argparse_checks_help_texts(cli, monkeypatch, name):
    base = argparse._ActionsContainer
    if not hasattr(base, "_check_help"):  # before Python 3.14, imitate it
        add = base.add_argument
        monkeypatch.setattr(base, "_check_help", lambda self, action: "%" in action.help, raising=False)
        monkeypatch.setattr(base, "add_argument", lambda self, *a, **k: self._check_help(add(self, *a, **k)))
    done = cli(name, "--help")
    assert done.code == 0
    assert "(default: auto)" in done.out
