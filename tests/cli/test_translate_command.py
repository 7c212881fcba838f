import gzip
import json
import signal
import subprocess
import time

import pytest

from engine import Translator
from tests.support.helpers import command, run

GOOD = "The man sees a lamp."


@pytest.fixture(scope="module")
def translated(toy):
    translator = Translator.load(toy)
    return lambda lines, **beam: "".join(f"{result.text}\n" for result in translator.translate(lines, **beam))


def test_a_pipe_gets_only_translations_and_leaves_no_files(toy, translated, tmp_path):
    done = run("translate", f"checkpoint={toy}", cwd=tmp_path, text=f"\ufeff{GOOD}\r\n\r\n東京\u2028{GOOD}")
    assert done.stdout == translated([GOOD, "", f"東京 {GOOD}"])
    assert "rule:classic|B:5|alpha:0.7" in done.stderr and "unknown: 1 line(s)" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_slow_pipe_is_answered_line_by_line_and_a_closed_one_ends_quietly(toy, translated):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command("translate", f"checkpoint={toy}"), **pipes, encoding="utf-8") as child:
        for line in (GOOD, "A girl buys the boat."):
            print(line, file=child.stdin, flush=True)
            assert child.stdout.readline() == translated([line])
        child.stdout.close()
        print(GOOD, file=child.stdin, flush=True)
        assert child.wait(60) == 141
        assert len(child.stderr.read().splitlines()) == 1  # the signature


def test_awkward_paths_and_gzip(cli, toy, translated, tmp_path):
    (tmp_path / "Ü b=c,d's.gz").write_bytes(gzip.compress(GOOD.encode("utf-16")))
    assert (
        cli("translate", f"checkpoint={toy}", "input=Ü b=c,d's.gz", "output='new/é, x.gz'", "encoding=utf-16").code == 0
    )
    assert gzip.decompress((tmp_path / "new/é, x.gz").read_bytes()).decode() == translated([GOOD])
    assert len(list((tmp_path / "new").iterdir())) == 1


def test_json_lines_in_and_out(cli, toy, tmp_path):
    records = [{"text": GOOD, "target_prefix": "Die Frau"}, {"text": GOOD, "required": ["Flasche"]}, {"text": ""}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    prefixed, required, blank = map(
        json.loads,
        cli("translate", f"checkpoint={toy}", "input=in.jsonl", "format=jsonl", "beam.n_best=2").out.splitlines(),
    )
    assert prefixed["text"].startswith("Die Frau") and "Flasche" in required["text"]
    assert blank == {"text": "", "flags": [], "hypotheses": []}
    assert [sum(h["token_log_probs"]) for h in prefixed["hypotheses"]] == pytest.approx(
        [h["log_prob"] for h in prefixed["hypotheses"][:2]], abs=1e-4
    )


def test_a_line_over_the_limit_loses_no_other(cli, toy, translated, tmp_path):
    (tmp_path / "in").write_text(f"{GOOD}\n{'lamp ' * 2000}\n{GOOD}\n")
    done = cli("translate", f"checkpoint={toy}", "input=in", "output=out")
    assert done.code == 1 and "line 2 is over the source limit" in done.err
    assert (tmp_path / "out").read_text() == translated([GOOD, "", GOOD])


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_never_looks_complete_and_resumes(cli, toy, toy_text, translated, tmp_path, stop):
    lines, keys = toy_text[0][:30], [f"checkpoint={toy}", "output=out"]
    (tmp_path / "out").write_text("an older result\n")
    with subprocess.Popen(command("translate", *keys), cwd=tmp_path, stdin=subprocess.PIPE, text=True) as child:
        print(*lines[:10], sep="\n", file=child.stdin, flush=True)
        partial = tmp_path / "out.partial"
        while not partial.exists() or partial.read_bytes().count(b"\n") < 11:
            assert child.poll() is None
            time.sleep(0.01)
        child.send_signal(stop)
        assert child.wait(60)
    assert (tmp_path / "out").read_text() == "an older result\n"
    partial.write_bytes(partial.read_bytes()[:-5])  # killed in the middle of a line

    (tmp_path / "in").write_text("\n".join(lines))
    (tmp_path / "other").write_text("\n".join(lines[::-1]))
    assert "add resume=true" in cli("translate", *keys, "input=in").err
    assert "other settings" in cli("translate", *keys, "input=in", "resume=true", "beam.B=2").err
    assert "line 1 of the input has changed" in cli("translate", *keys, "input=other", "resume=true").err
    assert "Translated 21 line(s)" in cli("translate", *keys, "input=in", "resume=true").err
    assert (tmp_path / "out").read_text() == translated(lines)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "other", "out"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["beam.B=0"], "beam.B must be"),
        (["beam.alpha=nan"], "beam.alpha must be"),
        (["beam.B=2", "beam.n_best=3", "format=jsonl"], "more than beam.B"),
        (["beam.n_best=2"], "format=jsonl"),
        (["beam.width=2"], "width"),
        (["workers=many"], "many"),
        (["beam.B=(1"], "(1"),
        (["device=cuda:99"], "CUDA device"),
        (["checkpoint=runs/none"], "does not exist"),
        (["input=missing"], "cannot read missing"),
        (["encoding=klingon"], "klingon"),
        (["output=in"], "overwrite the input"),
        (["output={toy}"], "model folder"),
        (["output={toy}/config.json"], "a file of a model"),
        (["input_format=jsonl"], "line 1, is not a JSON Lines record"),
        (["checkpoint=runs/none", "beam.algorithm=sample", "glossary=in"], "can't be combined"),
        (["checkpoint=runs/none", "beam.algorithm=exact", "anti_lm=x"], "can't be combined"),
    ],
)
def test_bad_input_gets_one_message(cli, toy, tmp_path, keys, cause):
    (tmp_path / "in").write_text(GOOD)
    done = cli("translate", f"checkpoint={toy}", "input=in", *(key.format(toy=toy) for key in keys))
    assert (done.code, done.out, len(done.err.splitlines())) == (1, "", 1) and cause in done.err
    assert (tmp_path / "in").read_text() == GOOD
