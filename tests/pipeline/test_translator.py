"""Lines of text through `Translator`, at once and as a stream."""

import itertools
import json
import queue
import shutil
import threading

import pytest
import torch

from engine import Line, Translator, WidebeamError
from tests.support.helpers import ROOT
from tests.support.oracles import HashModel

GOOD = "The man sees a lamp."


@pytest.fixture(scope="module")
def translator(toy):
    return Translator.load(toy, device="cpu", max_source_len=40)


def test_blank_lines_never_reach_the_model():
    model = HashModel(4)
    results = model.translator().translate(["", " \t", "\u200b\u00a0"])
    assert [(r.text, r.flags, r.hypotheses) for r in results] == [("", (), [])] * 3 and model.rows == 0


def test_flags(translator):
    long = "the man " * 40
    good, unknown, too_long, huge = translator.translate([GOOD, "The man sees 東京.", long, "x" * 5_000_000])
    assert (good.flags, too_long.flags, too_long.text, huge.flags) == ((), ("too_long",), "", ("too_long",))
    assert "unknown" in unknown.flags
    assert "truncated" in translator.translate([long], truncate=True)[0].flags
    assert translator.translate([GOOD], max_len=2)[0].flags[0] == "max_len"
    assert HashModel(4, eos_bias=50).translator().translate(["1"])[0].flags == ("empty_output",)


def test_output_is_one_line_whatever_the_model_emits():
    translator = HashModel(4).translator()
    translator.tokenizer.decode = lambda sequences: ["a\nb\r\nc\u2028d"] * len(sequences)
    assert translator.translate(["1"])[0].text == "a b c d"


def test_a_split_line_has_its_segments(translator):
    parts = [GOOD, "A woman buys the book."]
    (whole,) = translator.translate([" ".join(parts)], split_sentences=True)
    assert [segment.text for segment in whole.segments] == [result.text for result in translator.translate(parts)]
    assert whole.text == whole.hypotheses[0].text == " ".join(segment.text for segment in whole.segments)
    for line in (Line(" ".join(parts), target_prefix="Der"), Line(" ".join(parts), required=["Buch"])):
        assert not translator.translate([line], split_sentences=True)[0].segments


def test_scoring_text_equals_the_searchs_log_prob(translator):
    best = translator.translate([GOOD])[0].hypotheses[0]
    assert translator.score([GOOD, GOOD], [best.text, best.tokens]) == pytest.approx([best.log_prob] * 2, abs=1e-4)
    with pytest.raises(WidebeamError, match="2 in sources, but 1 in targets"):
        translator.score([GOOD, GOOD], ["x"])


def test_terms_come_from_a_glossary_and_an_unspellable_one_is_named(translator, caplog):
    first, second = translator.translate([GOOD, "A girl sees the boat."], glossary={"lamp": "Flasche", "boat": "東京"})
    assert "Flasche" in first.text and not first.missing_terms
    assert second.missing_terms == ("東京",) and "missing_term" in second.flags and second.text
    assert "line 2: the vocabulary can't spell the required term '東京'" in caplog.text


@pytest.mark.parametrize(
    ("lines", "cause"), [(GOOD, "not one string"), ([GOOD, None], "line 2"), (["\ud800"], "Unicode")]
)
def test_what_is_not_a_list_of_lines_is_refused(translator, lines, cause):
    with pytest.raises(WidebeamError, match=cause):
        translator.translate(lines)


def test_the_stream_equals_the_list_across_windows(translator, toy_text):
    lines = (toy_text[0] + [""]) * 5
    assert [r.text for r in translator.translate_iter(iter(lines), B=2)] == [
        r.text for r in translator.translate(lines, B=2)
    ]


def test_a_line_is_answered_while_the_next_is_awaited(translator):
    typed = queue.Queue()
    results = translator.translate_iter(iter(typed.get, None))
    for line in (GOOD, "", "A girl sees the boat."):
        typed.put(line)
        assert next(results).text == translator.translate([line])[0].text
    typed.put(None)
    assert list(results) == []


def test_an_endless_stream_is_read_only_a_bounded_way_ahead(translator):
    counter = itertools.count()
    results = translator.translate_iter((GOOD for _ in counter), B=1)
    next(results)
    results.close()
    assert next(counter) <= 3 * translator.engine.stream_batch_size + 2
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("widebeam_")]


def test_lines_before_a_failure_are_delivered(translator):
    def lines():
        yield from [GOOD] * 3
        raise OSError("the disk went away")

    results = translator.translate_iter(lines())
    assert len(list(itertools.islice(results, 3))) == 3
    with pytest.raises(OSError, match="disk"):
        next(results)


def test_loading_errors_name_their_cause(toy, tmp_path):
    with pytest.raises(WidebeamError, match="does not exist"):
        Translator.load(tmp_path / "missing")
    with pytest.raises(WidebeamError, match="unknown option 'B'"):
        Translator.load(toy, B=3)
    with pytest.raises(WidebeamError, match="CUDA device"):
        Translator.load(toy, device=f"cuda:{torch.cuda.device_count()}")
    with pytest.raises(WidebeamError, match="past the model's 1024 positions"):
        Translator.load(toy, max_source_len=2000)
    for name, content, cause in [
        ("model.safetensors", "", "cannot read the weights"),
        ("tokenizer.json", "{", "tokeniser"),
        ("config.json", '{"widebeam_format": 99}', "format 99"),
    ]:
        (shutil.copytree(toy, tmp_path / name) / name).write_text(content)
        with pytest.raises(WidebeamError, match=cause):
            Translator.load(tmp_path / name)


def test_an_ensemble_needs_one_vocabulary(toy, checkpoints):
    assert Translator.load([toy, toy]).translate([GOOD])[0].text == Translator.load(toy).translate([GOOD])[0].text
    with pytest.raises(WidebeamError, match="different vocabularies"):
        Translator.load([toy, checkpoints("t5")])


@pytest.mark.parametrize("architecture", ["gru", "transformer"])
def test_models_stored_in_format_1_still_decode_the_same(architecture):
    folder = ROOT / "tests/data/format-1" / architecture
    stored = json.loads((folder.parent / "outputs.json").read_text(encoding="utf-8"))[architecture]
    best = Translator.load(folder, device="cpu").translate([GOOD])[0].hypotheses[0]
    assert (best.text, best.log_prob) == (stored["text"], pytest.approx(stored["log_prob"], abs=1e-3))
