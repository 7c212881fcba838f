"""Added tokens, control tokens and the frame around a source, against transformers' tokenisers."""

import json
import multiprocessing
import pickle
import shutil

import pytest

hf = pytest.importorskip("transformers")

import torch  # noqa: E402

from engine import Translator  # noqa: E402
from engine.pipeline.inputs import frame_sources  # noqa: E402
from engine.tokenization.tokenizer import added_tokens  # noqa: E402
from tests.support import tiny  # noqa: E402
from tests.support.helpers import hub_translator  # noqa: E402
from tests.support.tiny import FAMILIES, LANGUAGES  # noqa: E402

PLAIN, SPECIAL = ["Zeppelin", "Zeppelins", "<b>"], ["<hl>", "[SEP]"]
LINES = [
    "The man sees <hl> a lamp <hl> today.",
    "Zeppelins<hl>Zeppelin",
    "The Zeppelin sees <b>the child [SEP] often.",
    "<hl>",
    "The man sees a lamp.",
]


def load(folder, family="", **options):
    return Translator.load(folder, device="cpu", **LANGUAGES.get(family, {}), **options)


def framed(translator, lines):
    return [list(source.tokens) for source in frame_sources(lines, translator.tokenizer, translator.info, False)]


def fine_tune(original, folder, change):
    """Save the checkpoint again after `change` has added to its tokeniser, or has returned another."""
    tokenizer, model = hf.AutoTokenizer.from_pretrained(original), hf.AutoModelForSeq2SeqLM.from_pretrained(original)
    tokenizer = change(tokenizer) or tokenizer
    torch.manual_seed(0)
    model.resize_token_embeddings(max(model.config.vocab_size, len(tokenizer) + 5), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return hf.AutoTokenizer.from_pretrained(folder)


def add_tokens(tokenizer):
    tokenizer.add_tokens(PLAIN)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)


def edit(path, **changes):
    values = json.loads(path.read_text(encoding="utf-8")) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}), encoding="utf-8")


@pytest.mark.parametrize("family", FAMILIES)
def test_added_tokens_are_read_and_written_as_in_transformers(checkpoints, tmp_path, family):
    theirs = fine_tune(checkpoints(family), tmp_path, add_tokens)
    translator = load(tmp_path, family)
    assert added_tokens(translator.tokenizer) - {"<mask>"} == {*PLAIN, *SPECIAL}
    expected = theirs(LINES).input_ids
    assert framed(translator, LINES) == expected
    bare = theirs(LINES, add_special_tokens=False).input_ids
    for ours, text in zip(translator.tokenizer.decode(expected), theirs.batch_decode(bare), strict=True):
        assert ours.replace(" ", "") == text.replace(" ", "")
    plain = theirs(["The Zeppelin sees <b> a lamp."], add_special_tokens=False).input_ids
    assert translator.tokenizer.decode(plain)[0].strip() == theirs.batch_decode(plain)[0].strip()
    result = translator.translate([LINES[-1]], target_prefix=["<hl> Die"], max_len=8)[0]
    assert result.text.startswith("<hl>") and theirs.convert_tokens_to_ids("<hl>") in result.hypotheses[0].tokens


@pytest.mark.parametrize("family", ["marian", "m2m100"])
def test_added_tokens_in_the_older_files(checkpoints, tmp_path, family):
    theirs = fine_tune(checkpoints(family), tmp_path, add_tokens)
    (tmp_path / "added_tokens.json").write_text(json.dumps(theirs.get_added_vocab()))
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=None)
    assert framed(load(tmp_path, family), LINES) == theirs(LINES).input_ids


@pytest.mark.parametrize("form", ["spiece.model", "flan"])
def test_t5s_sentinels_in_each_form_of_its_files(checkpoints, tmp_path, form):
    pieces = json.loads((checkpoints("t5") / "tokenizer.json").read_bytes())["model"]["vocab"]
    with_sentinels = hf.T5Tokenizer(
        vocab=[*map(tuple, pieces), *((f"<extra_id_{i}>", 0.0) for i in (2, 1, 0))], extra_ids=3
    )
    theirs = fine_tune(checkpoints("t5"), tmp_path, lambda _: with_sentinels)
    if form == "flan":
        edit(tmp_path / "tokenizer.json", pre_tokenizer={"type": "Metaspace", "replacement": "▁"})
    else:
        shutil.copy(checkpoints("t5") / "scratch/p", tmp_path / "spiece.model")
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / "tokenizer_config.json").write_text('{"extra_ids": 3}')
    lines = ["The <extra_id_0> sees <extra_id_2> lamp"]
    assert framed(load(tmp_path), lines) == theirs(lines).input_ids


def test_a_token_that_the_model_has_no_row_for_stays_text(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("bart"), tmp_path / "bart")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["pmal"])
    tokenizer.save_pretrained(folder)
    assert framed(load(folder), ["a pmal"]) == framed(load(checkpoints("bart")), ["a pmal"])


@pytest.mark.parametrize("family", FAMILIES)
def test_control_tokens_stay_text_in_a_line_but_not_in_the_prefix(checkpoints, tmp_path, family):
    def add_roles(tokenizer):
        tokenizer.add_tokens(["<|im_start|>", "[INST]"], special_tokens=True)
        tokenizer.chat_template = "[INST]{{ messages[0].content }}"

    theirs = fine_tune(checkpoints(family), tmp_path, add_roles)
    controls = [
        "</s>",
        "<pad>",
        "<|im_start|>",
        "[INST]",
        *{"m2m100": ["__de__"], "nllb": ["deu_Latn"]}.get(family, []),
    ]
    ids, text = theirs.convert_tokens_to_ids(controls), "The " + " man ".join(controls) + " a "
    tokenizer = load(tmp_path, family).tokenizer
    assert not set(ids) & set(tokenizer.encode([text])[0]) and tokenizer.decode([ids]) == [""]
    assert framed(load(tmp_path, family, source_prefix=text), ["lamp"]) == theirs([text + "lamp"]).input_ids


def bert_tokenizer(_):
    words = sorted({word for text in tiny.TEXT for word in text.lower().replace(".", " .").split() if word.isascii()})
    pieces = ["[PAD]", "[UNK]", "[SEP]", "[CLS]", "[MASK]", "##s", "[", "]", "sep", *words]
    return hf.BertTokenizer(vocab={piece: index for index, piece in enumerate(dict.fromkeys(pieces))})


@pytest.mark.parametrize("older_files", [False, True])
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_source_is_framed_by_the_tokeniser_and_not_by_the_family(checkpoints, tmp_path, family, older_files):
    roberta = hf.RobertaTokenizer.from_pretrained(checkpoints("bart"))
    theirs = fine_tune(checkpoints(family), tmp_path, bert_tokenizer if family == "bart" else lambda _: roberta)
    if older_files:
        theirs.backend_tokenizer.model.save(str(tmp_path))
        (tmp_path / "tokenizer.json").unlink()
        theirs = hf.AutoTokenizer.from_pretrained(tmp_path)
    lines = [*tiny.LINES[:4], f"The {theirs.mask_token} sees lamps 東"]
    translator, batch = load(tmp_path), theirs(lines, return_token_type_ids=False)
    assert framed(translator, lines) == batch.input_ids
    assert translator.tokenizer.unk == theirs.unk_token_id
    assert theirs.sep_token_id not in translator.tokenizer.encode([f"a {theirs.sep_token} a"])[0]
    assert translator.tokenizer.decode(batch.input_ids[:4]) == theirs.batch_decode(batch.input_ids[:4], True)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = model.generate(torch.tensor(batch.input_ids[:1]), num_beams=3, max_new_tokens=6)[0, 1:].tolist()
    tokens = translator.translate(lines[:1], B=3, max_len=6)[0].hypotheses[0].tokens
    assert tokens == [token for token in expected if token != translator.info.eos]


def round_trip(tokenizer):
    ids = tokenizer.encode([*LINES, "a </s> b<pad>"] * 50)
    return ids, tokenizer.decode(ids)


@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_a_tokeniser_is_the_same_after_pickling(checkpoints, family):
    tokenizer = load(checkpoints(family)).tokenizer
    assert round_trip(pickle.loads(pickle.dumps(tokenizer))) == round_trip(tokenizer)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("family", ["t5", "marian"])
def test_a_tokeniser_works_after_a_fork(checkpoints, family, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # the library then keeps the threads that a fork leaves behind
    tokenizer = load(checkpoints(family)).tokenizer
    expected = round_trip(tokenizer)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(round_trip, [tokenizer]).get(30) == expected


@pytest.mark.pretrained
def test_t5_fills_in_its_sentinels():
    name, line = "google-t5/t5-small", "The <extra_id_0> walks in <extra_id_1> park"
    translator, theirs = hub_translator(name, source_prefix=""), hf.AutoTokenizer.from_pretrained(name)
    batch = theirs([line], return_tensors="pt")
    expected = hf.AutoModelForSeq2SeqLM.from_pretrained(name).generate(**batch, max_new_tokens=20)[0, 1:-1]
    assert translator.translate([line], B=1, max_len=20)[0].text == theirs.decode(expected)
    assert "<extra_id_1>" in theirs.decode(expected)
