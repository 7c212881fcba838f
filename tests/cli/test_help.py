"""`--help` explains every key of a command, with its effective default."""

import re

import pytest
import yaml

from engine import BeamSettings, Translator
from engine.cli import app
from engine.cli.config_values import flatten_values
from engine.pipeline.hotwords import BONUS

COMMAND_LINES = [
    "evaluate", "translate", "transcribe", "serve", "train", "train model=transformer logger=tensorboard",
    "train checkpoint=x logger=wandb",
]  # fmt: skip


@pytest.fixture
def read_help(cli):
    def call(command_line):
        """Each entry's meaning and default, by its key."""
        result = cli(*command_line.split(), "--help")
        assert result.code == 0, result.err
        entries = re.findall(r"(?m)^  (\S+) +(.*)\(default: (.*)\)$", re.sub(r"\n {3,}", " ", result.out))
        return {key: (meaning.strip(), default) for key, meaning, default in entries}

    return call


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_every_key_has_a_meaning(cli, read_help, command_line):
    keys = flatten_values(yaml.safe_load(cli(*command_line.split(), "--cfg", "job").out)).keys() - {"logger._target_"}
    if command_line == "transcribe":
        keys = {key for key in keys if not key.startswith("beam.")} | {"beam.B"}
    described = {key for key, (meaning, _) in read_help(command_line).items() if meaning}
    assert keys - described == set(), "explain these keys in conf/help.yaml"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("evaluate", {"beam", "sweep", "logger"}),
        ("translate", {"beam"}),
        ("transcribe", {"beam"}),
        ("serve", {"beam"}),
        ("train", {"data", "model", "recipe", "logger"}),
    ],
)
def test_only_the_commands_own_groups_are_listed(read_help, command, expected):
    groups = {path.name for path in app.CONF.iterdir() if path.is_dir()}
    assert groups & read_help(command).keys() == expected


def test_beam_defaults_are_those_that_the_search_uses(read_help, toy, checkpoints):
    entries = read_help("translate")
    own, pretrained = (Translator.load(path, device="cpu").settings() for path in (toy, checkpoints("flan")))
    assert entries["beam.B"][1] == str(own.B)
    assert entries["beam.alpha"][1] == f"{own.alpha} for models of train.py, {pretrained.alpha} for Hugging Face models"


@pytest.mark.parametrize(
    ("command_line", "key", "expected"),
    [
        ("evaluate", "beam.node_budget", str(BeamSettings.node_budget)),
        ("evaluate", "hotword_bonus", f"{BONUS:g}"),
        ("evaluate", "data.split", "test"),
        ("evaluate sweep=beam", "data.split", "val"),
        ("evaluate beam=mbr", "beam.B", "32"),
        ("evaluate beam.early_stopping=never", "beam.rule", "transformers"),
        ("translate source_prefix=$5", "source_prefix", "$5"),
        ("transcribe", "beam.alpha", "1.0"),
        ("train", "data.source", "en"),
        ("train data=multi30k", "train.epochs", "5.0"),
    ],
)
def test_default_is_the_effective_value(read_help, command_line, key, expected):
    assert read_help(command_line)[key][1] == expected


def test_transcribe_omits_the_beam_keys_that_it_rejects(read_help):
    entries = read_help("transcribe")
    assert "beam.patience" in entries
    assert "beam.groups" not in entries
