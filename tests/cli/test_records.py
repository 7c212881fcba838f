"""What `translate` makes of each line of its input."""

import gzip
import json
import tracemalloc
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Translator, WidebeamError
from engine.cli import formats, records
from engine.io.files import iter_lines, read_lines
from engine.results import MAX_LINE_LENGTH, Translation
from tests.support.helpers import ROOT

MODEL = ROOT / "tests/data/format-1/transformer"
TEXT = "The man sees a lamp."
GOOD = json.dumps({"text": TEXT})


@pytest.fixture(scope="module")
def expected():
    return Translator.load(MODEL).translate([TEXT])[0].text


@pytest.fixture
def translate(cli, tmp_path):
    def call(lines, *keys, name="in.jsonl"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return cli("translate", f"checkpoint={MODEL}", f"input={name}", *keys)

    return call


def strict(line):
    return json.loads(line, parse_float=Decimal, parse_constant=pytest.fail)


BAD = {
    '{"text": null}': '"text" must be a string',
    '{"text": 5}': '"text" must be a string',
    '{"txet": "a"}': 'no "text"',
    '{"text": "a", "target_prefix": 1}': '"target_prefix" must be',
    '{"text": "a", "required": "Boot"}': '"required" must be',
    '{"text": "a", "required": [null]}': '"required" must be',
    '{"text": "a \\ud83d"}': "half of a character",
    '{"text": NaN}': '"text" must be a string',
    '{"text": "a", "weight": [-Infinity]}': "'weight' holds NaN or Infinity",
    '{"text": "a", "target_prefix": "東京"}': "東京",
    '{"text": "cut of': "broken at column",
    '{"text": "a"} {"text": "b"}': "broken at column",
    '"a string"': "not a JSON object",
    "[" * 100_000: "not a JSON object",
    '{"text": "a", "deep": ' + "[" * 100_000: "nested too deeply",
}


def test_a_bad_record_is_flagged_and_the_others_survive(translate, expected):
    done = translate(["first line", *(line for bad in BAD for line in (GOOD, bad))], "format=jsonl")
    results = [strict(line) for line in done.out.splitlines()]
    assert done.code == 1 and f"{len(BAD) + 1} invalid line(s)" in done.err and "line 3 is left empty" in done.err
    assert [result["text"] for result in results] == ["", *[expected, ""] * len(BAD)]
    for result, cause in zip(results[2::2], BAD.values(), strict=True):
        assert result["flags"] == ["invalid"] and cause in result["error"]


def test_too_many_glossary_hits_lose_one_line(translate, tmp_path):
    words = [a + b for a in "rstnmbdlgh" for b in "aeioudn"]
    (tmp_path / "terms.tsv").write_text("source\ttarget\n" + "".join(f"{word}x\t{word}\n" for word in words))
    crowded = " ".join(f"{word}x" for word in words)
    done = translate([TEXT, crowded, TEXT], "glossary=terms.tsv", "output=out.jsonl", name="in.en")
    flags = [strict(line)["flags"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert done.code == 1 and ["invalid" in some for some in flags] == [False, True, False]


@pytest.mark.parametrize(
    "lines",
    [
        ["[" * 100_000],
        ["", "Plain text.", "More of it."],
        ["Plain text."] * 500 + [GOOD],
        json.dumps([{"text": TEXT}] * 2, indent=1).splitlines(),
        ["[", f"{GOOD},", GOOD, "]"],
        ['{"en": "Hello."}'] * 3,
    ],
)
def test_a_file_that_is_not_json_lines_gets_one_message(translate, lines):
    done = translate(lines)
    assert (done.code, done.out, len(done.err.splitlines())) == (1, "", 1) and "not a JSON Lines record" in done.err


def test_other_fields_are_carried_exactly(translate, expected):
    fields = (
        f'"id": {"9" * 5000}, "price": 0.1234567890123456789, "big": 1e400, "half": "\\ud83d", "m": {{"a": [1.10]}}'
    )
    clashing = '{"text": null, "flags": 1, "input_flags": 2, "error": 3, "\\udc00": 4}'
    first, second = translate([f'{{{fields}, "text": "{TEXT}"}}', clashing], "format=jsonl").out.splitlines()
    assert first.startswith(f'{{{fields}, "text": "{expected}", "flags"')
    assert strict(second) == {
        **{"input_input_flags": 1, "input_flags": 2, "input_error": 3, "\udc00": 4},
        **{"text": "", "flags": ["invalid"], "error": '"text" must be a string', "hypotheses": []},
    }


def test_fields_that_plain_text_cannot_hold_are_named(translate, expected):
    done = translate([json.dumps({"text": TEXT, "requierd": ["Boot"]})])
    assert (done.code, done.out) == (0, f"{expected}\n") and "'requierd'" in done.err


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
trees = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@given(st.dictionaries(st.text().map("_".__add__), trees), st.booleans(), st.sampled_from(["", " ", "\t\r "]))
def test_any_fields_survive_on_one_line(fields, ascii_only, space):
    line = json.dumps({**fields, "text": "a"}, ensure_ascii=ascii_only, separators=(f"{space},{space}", f":{space}"))
    (record,) = records.from_jsonl([f"{space}{line}{space}"], "in")
    (written,) = formats.as_line(Translation("b"), record.fields, "jsonl").splitlines()
    assert json.loads(written) == {**fields, "text": "b", "flags": [], "hypotheses": []}


@pytest.mark.parametrize("suffix", [".ndjson", ".JSONL", ".NdJson.GZ", ".jsonl.Gz", ".json"])
def test_names_are_recognised_in_any_case(cli, tmp_path, expected, suffix):
    pack, unpack = (gzip.compress, gzip.decompress) if suffix.lower().endswith("gz") else (bytes, bytes)
    (tmp_path / f"in{suffix}").write_bytes(pack(GOOD.encode()))
    assert cli("translate", f"checkpoint={MODEL}", f"input=in{suffix}", f"output=out{suffix}").code == 0
    assert json.loads(unpack((tmp_path / f"out{suffix}").read_bytes()))["text"] == expected


def test_plain_text_has_one_line_for_each_record(translate):
    assert formats.as_line(Translation("a\r\nb\nc\u2028d"), {}, "text") == "a b c d"
    line = json.dumps({"text": f"{TEXT}\n\n- {TEXT}\n"})
    assert len(translate([line, GOOD], "split_sentences=true").out.splitlines()) == 2


@pytest.mark.parametrize(("name", "good"), [("in.en", TEXT), ("in.jsonl", GOOD)])
def test_a_huge_line_is_flagged_and_the_others_survive(translate, expected, name, good):
    done = translate([good, good.replace("man", "man " * MAX_LINE_LENGTH), good], "format=jsonl", name=name)
    results = [strict(line) for line in done.out.splitlines()]
    assert [result["text"] for result in results] == [expected, "", expected]
    assert done.code == 1 and results[1]["flags"] == ["too_long"] and "1,000,000 characters" in done.err


def test_a_huge_line_is_never_held_whole(tmp_path):
    (tmp_path / "in.gz").write_bytes(gzip.compress(b"a" * 50_000_000 + b"\nlast", 1))
    tracemalloc.start()
    first, last = iter_lines(tmp_path / "in.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(first) > MAX_LINE_LENGTH and last == "last" and peak < 10 * MAX_LINE_LENGTH
    with pytest.raises(WidebeamError, match="line 1, is over the limit"):
        read_lines(tmp_path / "in.gz")


@pytest.mark.parametrize("extra", range(-1, 5))
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r\n"), ("\ufeff", "\n")])
def test_the_limit_is_exact(tmp_path, extra, start, end):
    line = "a" * (MAX_LINE_LENGTH + extra)
    (tmp_path / "in").write_bytes(f"{start}{line}{end}last".encode())
    first, last = iter_lines(tmp_path / "in")
    assert last == "last" and (len(first) > MAX_LINE_LENGTH if extra > 0 else first == line)


@pytest.mark.parametrize("count", [3, 210_000])
def test_cr_ends_lines_only_where_there_is_no_lf(tmp_path, count):
    lines = [f"line {number}" if number % 3 != 1 else "" for number in range(count)]
    (tmp_path / "in").write_bytes("\r".join(lines).encode())
    assert read_lines(tmp_path / "in") == lines
    (tmp_path / "in").write_bytes(b"a\rb\nc\0\0\r\n")
    assert read_lines(tmp_path / "in") == ["a\rb", "c"]
    (tmp_path / "in").write_bytes(b"a\r" * MAX_LINE_LENGTH + b"b\nc")
    with pytest.raises(WidebeamError, match="save it with one kind"):
        read_lines(tmp_path / "in")
