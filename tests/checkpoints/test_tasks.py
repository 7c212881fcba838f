"""The task, the prompt and the languages, given at each call; and the families whose languages are tags."""

import json
import shutil

import pytest

hf = pytest.importorskip("transformers")

from engine import Translator, WidebeamError  # noqa: E402
from engine.pipeline.inputs import frame_sources  # noqa: E402
from tests.support.helpers import tokens_of  # noqa: E402
from tests.support.tiny import LANGUAGES, LATER_FAMILIES, LINES, PAIRS, edited  # noqa: E402

TABLE = {
    "summarization": {"prefix": "summarize: ", "num_beams": 2, "max_length": 5},
    "translation_en_to_de": {"prefix": "translate English to German: ", "num_beams": 3},
}
SOME, TARGETS = LINES[:3], [target for _, target in PAIRS["test"]]


def load(folder, **options):
    return Translator.load(folder, device="cpu", **options)


def everything(translator, **task):
    """What each method gives."""
    return (
        translator.settings(**task),
        tokens_of(translator.translate([*SOME, " ".join(SOME[:2])], **task)),
        tokens_of(translator.translate_iter(SOME, B=1, **task)),
        tokens_of(translator.translate_ranked(SOME, [(0, 0)], **task)[0]),
        tokens_of(translator.translate(SOME, allowed=TARGETS[:4], B=2, **task)),
        translator.score(SOME[:1], TARGETS[:1], **task),
        translator.target_tokens(TARGETS[0], **task),
        translator.trace(SOME[0], **task).best.tokens,
    )


def test_a_task_at_the_call_is_the_same_as_at_loading(checkpoints, tmp_path):
    folder = edited(checkpoints("t5"), tmp_path / "t5", config={"task_specific_params": TABLE})
    untold, told = load(folder), load(folder, task="translation_en_to_de")
    for task in ({"task": "summarization"}, {"source_prefix": "</s> say: "}):
        expected = everything(load(folder, **task))
        assert everything(untold, **task) == expected == everything(told, **task) != everything(told)
    assert everything(load(folder, source_prefix=""), task="translation_en_to_de") == everything(told)
    for call, cause in [
        (lambda: untold.score(SOME, SOME), "needs to be told its task"),
        (lambda: untold.translate(SOME, task="dancing"), "task=dancing is not among"),
        (lambda: told.translate(SOME, target_lang="fr"), "this model or task has de"),
        (lambda: told.translate(SOME, task=3), "task must be text"),
        (lambda: told.score(SOME, SOME, B=3), "unknown option 'B'"),
        (lambda: load(folder, task="dancing"), "task=dancing is not among"),
        (lambda: load(folder, anti_lm=folder), "needs to be told its task"),
        (lambda: load(folder, anti_lm=folder, source_prefix="").translate(SOME, task="summarization"), "anti_lm"),
    ]:
        with pytest.raises(WidebeamError, match=cause):
            call()


@pytest.mark.parametrize("family", ["nllb", "mbart", "mbart50"])
def test_languages_at_the_call_are_the_same_as_at_loading(checkpoints, family):
    folder, there, back = checkpoints(family), LANGUAGES[family], {"source_lang": "German", "target_lang": "en"}
    told, untold = load(folder, **there), load(folder)
    assert everything(untold, **there) == everything(told) != everything(told, **back) == everything(untold, **back)
    assert everything(untold, **back) == everything(load(folder, **back))
    with pytest.raises(WidebeamError, match="needs target_lang="):
        untold.translate(SOME, source_lang="en")


def test_a_reverse_model_follows_the_calls_languages(checkpoints):
    folder, there = checkpoints("nllb"), LANGUAGES["nllb"]
    untold, told = load(folder, reverse=folder), load(folder, reverse=folder, **there)
    ours, expected = untold.translate(SOME, max_len=6, **there), told.translate(SOME, max_len=6)
    assert [r.hypotheses[0].score for r in ours] == pytest.approx([r.hypotheses[0].score for r in expected], abs=1e-3)


@pytest.mark.parametrize("command", ["translate", "evaluate"])
def test_the_commands_refuse_before_they_write_anything(checkpoints, cli, tmp_path, command):
    (tmp_path / "in.txt").write_text(LINES[0])
    files = ["input=in.txt"] if command == "translate" else ["source=in.txt", "reference=in.txt"]
    refused = cli(command, f"checkpoint={checkpoints('nllb')}", *files, "output=out", "source_lang=en")
    assert refused.code != 0 and "needs target_lang=" in refused.err and not [*tmp_path.glob("out*")]


def as_first_published(saved, folder, family):
    """With a SentencePiece model in place of tokenizer.json, and no list of the added tokens."""
    shutil.copytree(saved, folder)
    name = "sentencepiece.bpe.model" if family.startswith("mbart") else "spiece.model"
    shutil.copy(saved / "scratch" / ("p" if family == "mt5" else name), folder / name)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 0} if family == "mt5" else {}))
    if family == "mbart50":
        config = json.loads((folder / "config.json").read_bytes()) | {"tokenizer_class": "MBart50Tokenizer"}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_a_family_equals_transformers_in_both_forms_of_its_tokeniser(checkpoints, tmp_path, family):
    saved = checkpoints(family)
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(saved), hf.AutoTokenizer.from_pretrained(saved)
    key = {"mbart": "decoder_start_token_id", "mbart50": "forced_bos_token_id"}.get(family)
    language = {key: tokenizer.convert_tokens_to_ids("de_DE")} if key else {}
    batch = tokenizer(LINES, padding=True, return_tensors="pt")
    rows = model.generate(**batch, **language, num_beams=3, max_new_tokens=10).tolist()
    expected = [[row[1 : [*row, tokenizer.eos_token_id].index(tokenizer.eos_token_id, 1)]] for row in rows]
    lines = [*LINES, "Two  spaces, 東京!", *(["A <mask_2> sees <mask_1>"] if family == "pegasus" else [])]
    for folder in (saved, as_first_published(saved, tmp_path / family, family)):
        translator = load(folder, **LANGUAGES.get(family, {}))
        sources = frame_sources(lines, translator.tokenizer, translator.info, False)
        assert [list(source.tokens) for source in sources[:13]] == tokenizer(lines[:13]).input_ids
        assert all({2, 3} <= set(source.tokens) for source in sources[13:])
        assert tokens_of(translator.translate(LINES, B=3, max_len=10)) == expected
        framed = tokenizer(TARGETS).input_ids
        assert [text.strip() for text in translator.tokenizer.decode(framed)] == TARGETS
        assert not {*translator.info.source_tail} & {*translator.tokenizer.encode(["a </s> b en_XX"])[0]}


def test_mbart_takes_a_published_target_and_splits_only_translations(checkpoints, tmp_path):
    german = load(checkpoints("mbart"), **LANGUAGES["mbart"]).info
    folder = edited(
        checkpoints("mbart"), tmp_path / "en-de", generation_config={"decoder_start_token_id": german.start}
    )
    info = load(folder, source_lang="en").info
    assert (info.start, info.target_lang, info.splits_sentences) == (german.start, "de_DE", True)
    assert not load(folder, source_lang="de").info.splits_sentences
