"""Files as users save them, and vocabularies."""

import gzip

import pytest

from engine import WidebeamError
from engine.io.files import read_lines
from engine.tokenization.tokenizer import UNK, Subwords
from engine.training import toy

LINES = ["Grüße", "", "one\u2028line\x85with\fodd\rmarks", "last"]
CLEAN = "".join(f"{line}\n" for line in LINES)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", CLEAN.encode(), "utf-8"),
        ("a.txt", CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        ("a.txt", CLEAN[:-1].encode(), "utf-8"),
        ("a.txt.gz", gzip.compress(CLEAN.encode()), "utf-8"),
        ("a.txt", CLEAN.encode("utf-16"), "utf-16"),
    ],
)
def test_every_way_of_saving_gives_the_same_lines(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert read_lines(tmp_path / name, encoding) == LINES


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", CLEAN.encode("utf-16"), "encoding=utf-16"),
        ("a.txt", "one\ntwo\n".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", "Grüße\n".encode("latin-1"), "encoding=latin-1"),
        ("a.txt.gz", gzip.compress(CLEAN.encode())[:-9], "cannot read"),
        ("a.txt.gz", b"plain", "cannot read"),
    ],
)
def test_unreadable_files_are_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WidebeamError, match=cause) as caught:
        read_lines(tmp_path / name)
    assert name in str(caught.value)


def test_a_learnt_vocabulary_keeps_text_as_text():
    texts = ["Close the tag with </s> here, <pad>.", "Grüße aus Köln!"]
    vocabulary = Subwords.learn(texts * 50, 200)
    encoded = vocabulary.encode([*texts, "Gru\u0308ße \t aus", "東京"])
    assert vocabulary.decode(encoded[:3]) == [*texts, "Grüße aus"]
    assert min(encoded[0]) > UNK and UNK in encoded[3]
    assert Subwords.learn(texts * 50, 200).definition == vocabulary.definition


def test_the_toy_task_is_seeded_and_holds_its_sources_out():
    splits = toy.generate(train=3000)
    assert splits == toy.generate(train=3000) != toy.generate(seed=1, train=3000)
    assert len({source for pairs in splits.values() for source, _ in pairs}) == 4000
