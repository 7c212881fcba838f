"""`translate` never loses or exposes what was on the disk."""

import json
import shutil
import stat
import subprocess

import pytest

from engine.cli import formats
from tests.support.helpers import ROOT, command

STORED = ROOT / "tests/data/format-1"
TEXT = "The man sees a lamp."


@pytest.fixture
def translate(cli, tmp_path):
    shutil.copytree(STORED / "transformer", tmp_path / "model")
    (tmp_path / "in").write_text(f"{TEXT}\n" * 3)
    return lambda *keys: cli("translate", "checkpoint=model", "device=cpu", "input=in", *keys)


def failing_at(monkeypatch, number):
    calls, as_line = iter(range(1, 1000)), formats.as_line

    def fail(*arguments):
        if next(calls) == number:
            raise OSError(28, "No space left on device")
        return as_line(*arguments)

    monkeypatch.setattr(formats, "as_line", fail)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_failed_run_leaves_the_old_output_and_everything_private(translate, tmp_path, monkeypatch):
    out, partial = tmp_path / "old.de", tmp_path / "old.de.partial"
    out.write_text("old\n")
    out.chmod(0o600)
    for name in ("old.de.lock", "old.de.previous"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    failing_at(monkeypatch, 2)
    done = translate("output=old.de")
    assert done.code == 1 and f"cannot write {partial}: No space" in done.err
    assert contents(tmp_path) == before | {partial: partial.read_bytes()}
    assert stat.S_IMODE(partial.stat().st_mode) == 0o600

    assert "Translated 2 line(s)" in translate("output=old.de", "resume=true").err
    assert contents(tmp_path) == before | {out: translate().out.encode()}
    assert stat.S_IMODE(out.stat().st_mode) == 0o600


def test_a_run_that_fails_at_once_leaves_nothing(translate, tmp_path, monkeypatch):
    before = set(tmp_path.rglob("*"))
    failing_at(monkeypatch, 1)
    assert translate("output=new/out").code == 1 and set(tmp_path.rglob("*")) == before


def test_a_changed_field_is_noticed_on_resuming(translate, tmp_path, monkeypatch):
    keys = "input_format=jsonl", "output=out.jsonl", "resume=true"
    failing_at(monkeypatch, 2)
    for label, message in (("a", "No space"), ("b", "line 1 of the input has changed"), ("a", "Translated 1 line")):
        (tmp_path / "in").write_text(f"{json.dumps({'id': label, 'text': TEXT})}\n" * 2)
        assert message in translate(*keys).err


def test_standard_output_is_appended_to(translate, tmp_path):
    (tmp_path / "all.de").write_text("earlier\n")
    with (tmp_path / "all.de").open("a") as file:
        arguments = command("translate", "checkpoint=model", "device=cpu", "input=in", "output=/dev/stdout")
        subprocess.run(arguments, cwd=tmp_path, stdout=file, check=True)
    assert (tmp_path / "all.de").read_text() == f"earlier\n{translate().out}"


def test_a_full_device_is_named(translate):
    assert translate("output=/dev/full").err.endswith("error: cannot write /dev/full: No space left on device\n")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["glossary=~/terms.tsv", "output=terms.tsv"], "overwrite the input"),
        (["output=link"], "overwrite the input"),
        (["output=model/generation_config.json"], "file of a model"),
        (["output=model/splits/test.target"], "file of a model"),
        (["output=in/out"], "cannot write in/out"),
        (["output=new/"], "is a folder"),
        (["input=~missing.txt"], "cannot read ~missing.txt"),
        (["output=loop"], "loop"),
        (["output=mine"], "mine.partial is in the way"),
    ],
)
def test_files_that_are_not_ours_are_left_alone(translate, tmp_path, monkeypatch, keys, cause):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "terms.tsv").write_text("lamp\tFlasche\n")
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "mine.partial").touch()
    before = contents(tmp_path)
    done = translate(*keys)
    assert (done.code, len(done.err.splitlines())) == (1, 1) and cause in done.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("plain.de", ["input=in.en"]),
        ("terms.de", ["input=in.en", "glossary=terms.tsv", "beam.B=3"]),
        ("out.jsonl", ["input=in.jsonl", "format=jsonl"]),
    ],
)
def test_a_run_that_format_1_left_is_resumed(translate, tmp_path, name, keys):
    """The stored files are those of a run that was killed after three lines."""
    shutil.copytree(STORED / "interrupted", tmp_path, dirs_exist_ok=True)
    (tmp_path / f"{name}.previous").chmod(0o600)
    stored = [row.split("\t", 2)[2] for row in (tmp_path / f"{name}.partial").read_text().splitlines()[1:]]
    before, resumed = contents(tmp_path), [*keys, f"output={name}", "resume=true"]
    assert "other settings" in translate(*resumed, "truncate=true").err and contents(tmp_path) == before

    assert translate(*resumed).code == 0
    lines, fresh = (tmp_path / name).read_text().splitlines(), translate(*keys).out.splitlines()
    if name.endswith("jsonl"):
        assert [json.loads(line).get("id") for line in lines] == [7, None, "x", 9]
        assert all(line.endswith(row[1:]) for line, row in zip(lines, stored, strict=False)) and lines[3:] == fresh[3:]
    else:
        assert lines == stored + fresh[3:]
    assert not list(tmp_path.glob(f"{name}.*")) and stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_format_1_is_resumed_with_a_glossary_that_it_spelt_differently(translate, tmp_path):
    """Format 1 kept soft hyphens and decomposed accents in terms, and took a run of Lao letters for one word."""
    shutil.copytree(STORED / "interrupted", tmp_path, dirs_exist_ok=True)
    entries = "hos\xadpital\tKranken\xadhaus\ngirl\tMa\u0308dchen\nລາວ\tLaos\n"
    with (tmp_path / "terms.tsv").open("a", encoding="utf-8") as file:
        file.write(entries)
    partial = tmp_path / "terms.de.partial"
    header, *rows = partial.read_text().splitlines(keepends=True)
    stored_digest = "3d667e2ca49031efc90a9fb97c23e07052f444d4b7f17c592ea6e78db0e1b389"  # from format 1's own code
    partial.write_text("".join([f"{header.rpartition(' ')[0]} {stored_digest}\n", *rows]))
    keys = ["input=in.en", "glossary=terms.tsv", "beam.B=3", "output=terms.de", "resume=true"]
    assert "other settings" in translate(*keys, "glossary_columns=[2,1]").err
    assert translate(*keys).code == 0
    assert (tmp_path / "terms.de").read_text().startswith(rows[0].split("\t")[2])


def test_truncating_is_advised_only_where_it_helps(translate, tmp_path):
    (tmp_path / "in").write_text(f"{'a' * 1_000_001}\n{TEXT}\n")
    done = translate()
    assert done.code == 1 and "1 line(s) over the limit of 1,000,000 characters" in done.err
    assert "truncate" not in done.err.splitlines()[-1] and "tokens" not in done.err.splitlines()[-1]
    (tmp_path / "in").write_text(f"{'a' * 1_000_001}\n{'a ' * 5000}\n{'a ' * 5000}\n")
    error = translate().err.splitlines()[-1]
    assert "1 line(s) over the limit of 1,000,000" in error and "2 line(s)" in error and "truncate=true" in error


def test_the_jobs_of_a_sweep_never_replace_each_others_output(translate, tmp_path):
    done = translate("-m", "beam.max_len=1,9", "output=out")
    assert done.code == 1 and "its own file" in done.err and "Traceback" not in done.err
    assert (tmp_path / "out").read_text() == translate("beam.max_len=1").out
    assert translate("-m", "beam.B=1,2", "output=out.${beam.B}.txt").code == 0
    assert sorted(path.name for path in tmp_path.glob("out.*")) == ["out.1.txt", "out.2.txt"]
