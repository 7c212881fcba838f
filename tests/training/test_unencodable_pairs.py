"""Training on text that the vocabulary cannot encode."""

import json
import shutil
from pathlib import Path

import pytest

from engine.checkpoints.folder import read_subwords
from engine.cli.train import recipe_for
from engine.datasets.pairs import Pairs
from engine.training import start
from engine.training.tokens import Tokens
from engine.training.toy import generate
from tests.support.helpers import ROOT

PAIRS = generate(train=100, held_out=4)
JSON_TARGET, POLISH_TARGET = '{"price": 3}', "Prom płynął"


def replace_targets(target, count):
    return [(source, target) for source, _ in PAIRS["train"][:count]] + PAIRS["train"][count:]


@pytest.fixture
def train(cli, tmp_path):
    def call(pairs, *keys):
        rows = [(*pair, "train") for pair in pairs] + [(*pair, s) for s in ("val", "test") for pair in PAIRS[s]]
        records = (json.dumps(dict(zip(("source", "target", "split"), row, strict=True))) for row in rows)
        (tmp_path / "pairs.jsonl").write_text("\n".join(records))
        return cli("train", "data.file=pairs.jsonl", "train.epochs=0.1", "device=cpu", "output=run", *keys)

    return call


@pytest.mark.parametrize(("target", "character"), [(JSON_TARGET, "'{'"), (POLISH_TARGET, "'ł'")])
@pytest.mark.parametrize("family", ["t5", "marian"])
def test_many_unencodable_targets_are_rejected_before_training(train, checkpoints, family, target, character):
    result = train(replace_targets(target, 30), f"checkpoint={checkpoints(family)}")
    assert result.code == 1
    assert "30 of 100 training targets (30.0%)" in result.err
    assert character in result.err
    assert not Path("run").exists()


def test_new_model_with_another_runs_vocabulary_is_checked(train, toy):
    result = train(replace_targets(POLISH_TARGET, 30), f"data.vocabulary={toy}", "model.width=4")
    assert result.code == 1
    assert "'ł'" in result.err


def test_byte_level_vocabulary_encodes_every_target(train, checkpoints):
    result = train(replace_targets(POLISH_TARGET, 30), f"checkpoint={checkpoints('bart')}")
    assert "on 100 pairs" in result.err


def test_few_unencodable_targets_are_skipped_and_counted(toy, caplog):
    recipe = recipe_for(f"checkpoint={toy}")
    model, pairs = start.from_checkpoint(recipe), list(PAIRS["train"])
    for index in (0, 40, 99):
        pairs[index] = (pairs[index][0], "ł")
    tokens = Tokens(Pairs(pairs), model.tokenizer, model.info, recipe.data)
    assert set(range(100)) - set(tokens.usable.tolist()) == {0, 40, 99}
    assert "3 of 100 training targets (3.0%)" in caplog.text


def test_source_with_some_unknown_characters_is_kept_and_counted(train, toy):
    result = train([(f"{source} ł", target) for source, target in PAIRS["train"]], f"checkpoint={toy}")
    assert "100 of 100 training sources" in result.err
    assert "on 100 pairs" in result.err


def test_sources_in_an_unknown_script_are_rejected(train, toy):
    result = train([("渡轮晚点了", target) for _, target in PAIRS["train"]], f"checkpoint={toy}")
    assert result.code == 1
    assert "hides 100% of the sources' characters" in result.err


def test_run_that_started_with_unencodable_targets_resumes_with_them(cli, tmp_path):
    shutil.copytree(ROOT / "tests/data/format-2/interrupted", tmp_path, dirs_exist_ok=True)
    definition = Path("run/tokenizer.json")
    content = json.loads(definition.read_text())
    content["normalizer"] = {"type": "Replace", "pattern": {"String": "."}, "content": "ł"}
    definition.write_text(json.dumps(content))
    tokenizer = read_subwords(definition)
    assert tokenizer.unk in tokenizer.encode(["."])[0]
    assert cli("train", "resume=true", "output=run", "device=cpu").code == 0
    assert json.loads(Path("run/training.json").read_text())["check_encodable"] is False
