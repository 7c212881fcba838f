"""`train.py checkpoint=...`, and the folders that it leaves."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.simulation import simulated_gpu
from engine import Translator, WidebeamError
from engine.checkpoints import loading, settings
from engine.checkpoints.export import export_model
from engine.training.module import Seq2Seq
from tests.support.helpers import ROOT

hf = pytest.importorskip("transformers")
from tests.support import tiny  # noqa: E402

QUICK = ["data.file=pairs.tsv", "train.batch_tokens=900", "train.check_every=100", "device=cpu"]
TASKS = {
    "translation_en_to_de": {"prefix": "to German: ", "num_beams": 3, "max_length": 30},
    "other": {"prefix": "x: "},
}
STORED = ROOT / "tests/data/format-2"


@pytest.fixture
def train(cli, tmp_path):
    rows = [("en", "de"), *tiny.PAIRS["train"][:40]]
    (tmp_path / "pairs.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in rows), encoding="utf-8")
    return lambda checkpoint, *keys: cli("train", f"checkpoint={checkpoint}", *QUICK, *keys)


def scores(folder):
    rows = [row.split(",") for row in Path(folder, "curves.csv").read_text().splitlines()[1:]]
    return {int(row[0]): float(row[3]) for row in rows if row[3]}


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.fixture
def rising(monkeypatch):
    """Each validation beats the last, so the trained weights are the ones kept."""
    values = iter(range(1000))
    monkeypatch.setattr("engine.training.validation.Validation.__call__", lambda *_: next(values))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.LATER_FAMILIES])
def test_the_result_remembers_its_task_and_exports_with_the_same_output(train, checkpoints, rising, family, tmp_path):
    told, origin, prefix = tiny.LANGUAGES.get(family, {}), checkpoints(family), ""
    if family == "t5":
        origin = tiny.edited(origin, tmp_path / "t5", config={"task_specific_params": TASKS})
        told, prefix = {"task": "translation_en_to_de"}, "to German: "
    elif family == "flan":
        told = {"source_prefix": (prefix := "Say: ")}
    done = train(
        origin,
        *(f"{key}={value}" for key, value in told.items()),
        "model.dropout=0",
        "train.learning_rate=3e-4",
        "output=run",
    )
    assert done.code == 0, done.err
    tuned, before = Translator.load("run", device="cpu"), Translator.load(origin, device="cpu", **told)
    for key in ("source_prefix", "source_head", "source_tail", "start", "source_lang", "target_lang"):
        assert getattr(tuned.info, key) == getattr(before.info, key)
    sources, targets = zip(*tiny.PAIRS["train"][:8], strict=True)
    assert sum(tuned.score(sources, targets)) > sum(before.score(sources, targets)) + 1

    export_model("run", "exported")
    assert not {"training.json", "resume.ckpt"} & {path.name for path in Path("exported").iterdir()}
    theirs, notes = hf.AutoModelForSeq2SeqLM.from_pretrained("exported", output_loading_info=True)
    assert not notes["missing_keys"] and not notes["unexpected_keys"]
    tokenizer = hf.AutoTokenizer.from_pretrained("exported")
    for line, result in zip(
        tiny.LINES[:3], tuned.translate(tiny.LINES[:3], max_len=12, split_sentences=False), strict=True
    ):
        found = theirs.generate(
            **tokenizer(prefix + line, return_tensors="pt"), max_new_tokens=12, num_beams=tuned.settings().B
        )
        assert [token for token in found[0, 1:].tolist() if token != tuned.info.eos] == result.hypotheses[0].tokens


@pytest.mark.parametrize("family", ["flan", "bart", "marian"])
def test_the_saved_weights_are_the_trained_ones(train, checkpoints, rising, family):
    assert train(checkpoints(family), "train.learning_rate=1e-2", "output=run").code == 0
    trained = torch.load("run/resume.ckpt", weights_only=True)["state_dict"]
    for name, weight in loading.load(["run"], settings.ModelSettings()).network.named_parameters():
        assert torch.equal(weight, trained[f"network.{name}"]), name


@pytest.mark.parametrize("metric", ["bleu", "wer"])
def test_training_that_harms_leaves_the_starting_model(cli, train, toy, metric):
    done = train(toy, "train.learning_rate=0.5", f"metric={metric}", "output=run")
    first, last = scores("run").values()
    assert (first < last) == (metric == "wer") and first != last and weights("run") == weights(toy)
    assert "did not improve on the starting model" in done.err
    assert cli("evaluate", "checkpoint=run", "data.split=val", "beam.B=1", "output=scores").code == 0
    assert json.loads(Path("scores/metrics.json").read_text())[metric] == pytest.approx(first)


def test_a_resumed_run_equals_an_unbroken_one(cli, train, checkpoints, monkeypatch):
    Path("length.py").write_text("def longer(hypothesis, reference):\n    return len(hypothesis)\n")
    keys = [
        checkpoints("bart"),
        "train.epochs=4",
        "train.accumulate=2",
        "train.check_every=2",
        "metric=length.py:longer",
    ]
    step = Seq2Seq.training_step

    def interrupted(module, batches):
        if module.global_step == 3:
            raise WidebeamError("the power is off")
        return step(module, batches)

    with monkeypatch.context() as patch:
        patch.setattr(Seq2Seq, "training_step", interrupted)
        assert "power is off" in train(*keys, "output=broken").err
    assert "runs only if you name it" in cli("train", "resume=true").err
    assert "was started with checkpoint=" in train(checkpoints("marian"), *keys[1:], "resume=true").err
    assert cli("train", "resume=true", "device=cpu", keys[-1]).code == train(*keys, "output=whole").code == 0
    assert weights("broken") == weights("whole") and scores("broken") == scores("whole")
    ends = [torch.load(f"{name}/resume.ckpt", weights_only=True)["state_dict"] for name in ("broken", "whole")]
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_a_whole_run_as_a_gpu_does_it_equals_the_cpus(train, toy, rising):
    keys = [toy, "train.epochs=25", "train.batch_tokens=300", "train.check_every=45"]
    train(*keys, "output=cpu")
    with simulated_gpu(strict=False) as counts:
        assert train(*keys, "output=gpu").code == 0
    cpu, gpu = (
        [row.split(",")[:3] for row in Path(n, "curves.csv").read_text().splitlines()[2:]] for n in ("cpu", "gpu")
    )
    assert 0 < counts.captures <= 4 and len(cpu) > 2
    assert [list(map(float, row)) for row in gpu] == [pytest.approx(list(map(float, row)), rel=1e-3) for row in cpu]


def test_limits_on_the_length_follow_the_corpus(train, checkpoints, rising, tmp_path):
    for name, limits in (("short", {"max_length": 10}), ("long", {"min_length": 100, "max_length": 120})):
        origin = tiny.edited(checkpoints("bart"), tmp_path / f"{name}_start", generation_config=limits)
        assert train(origin, f"output={name}").code == 0
    short, long = (Translator.load(name, device="cpu") for name in ("short", "long"))
    lengths = sorted(len(short.target_tokens(target)) for _, target in tiny.PAIRS["train"][:40])
    assert short.info.published_steps > lengths[-1] and long.info.published_steps == 119
    assert 0 < long.settings().min_len < lengths[10]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["model=gru"], "brings its own architecture"),
        (["recipe=gpu"], "brings its own architecture"),
        (["data.source=de", "data.target=en"], "another language than the model's"),
        (["checkpoint=null", "task=summarization"], "needs checkpoint="),
        (["checkpoint=gpt2"], "is a decoder-only model (gpt2)"),
        (["checkpoint=whisper"], "is a Whisper model"),
        (["metric=meteor"], "metric must be one of"),
    ],
)
def test_what_cannot_be_fine_tuned_is_refused(train, toy, keys, cause):
    for name, kind in (("gpt2", "GPT2LMHeadModel"), ("whisper", "WhisperForConditionalGeneration")):
        Path(name).mkdir()
        Path(name, "model.safetensors").touch()
        Path(name, "config.json").write_text(json.dumps({"model_type": name, "architectures": [kind]}))
    done = train(toy, *keys, "output=run")
    assert done.code == 1 and cause in done.err and not Path("run").exists()


def test_a_stored_fine_tuned_model_opens(tmp_path):
    translator, expected = (
        Translator.load(STORED / "tuned", device="cpu"),
        json.loads((STORED / "outputs.json").read_text()),
    )
    assert (translator.info.source_prefix, translator.info.target_lang) == ("to German: ", "de")
    assert translator.score(*zip(*expected["pairs"], strict=True)) == pytest.approx(expected["scores"], rel=1e-4)
    assert Translator.load(STORED / "tuned", device="cpu", task="other").info.source_prefix == "x: "
    newer = tiny.edited(STORED / "tuned", tmp_path / "newer", config={"widebeam_tuning": {"format": 2}})
    with pytest.raises(WidebeamError, match="has format 2"):
        Translator.load(newer)


def test_a_stored_unfinished_run_of_format_2_is_resumed(cli, tmp_path):
    shutil.copytree(STORED / "interrupted", tmp_path, dirs_exist_ok=True)
    first = scores("run")
    assert cli("evaluate", f"checkpoint={STORED / 'tuned'}", "source=pairs.tsv", "beam.max_len=3").code == 0
    assert cli("train", "resume=true", "output=run", "device=cpu").code == 0
    assert first.items() < scores("run").items()
    assert cli("evaluate", "checkpoint=run", "output=scores").code == 0
    assert json.loads(Path("scores/metrics.json").read_text())["metric"] == "chrF"
