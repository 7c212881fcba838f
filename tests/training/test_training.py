import functools
import gzip
import hashlib
import http.server
import signal
import subprocess
import threading
import time

import pytest
from hydra import compose, initialize_config_dir

from engine import Translator, WidebeamError, corpus_bleu
from engine.cli import app
from engine.cli.config_values import resolve_values
from engine.training import multi30k, toy
from engine.training.settings import Recipe
from tests.support.helpers import command, corpus_file, run

SMALL = [
    "data=files",
    "data.dir=a corpus, ü=1",
    "model.width=16",
    "data.vocab_size=150",
    "train.batch_tokens=300",
    "device=cpu",
]
TRANSFORMER = ["model=transformer", "model.hidden=16", "model.encoder_layers=1", "model.decoder_layers=1"]


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "a corpus, ü=1"
    folder.mkdir()
    for split, pairs in toy.generate(train=200, held_out=10).items():
        (folder / f"{split}.en").write_text("".join(f"{source}\r\n" for source, _ in pairs), encoding="utf-8-sig")
        (folder / f"{split}.de.gz").write_bytes(gzip.compress("\n".join(target for _, target in pairs).encode()))
    return folder


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_the_toy_model_learns_and_the_best_is_kept(toy):
    sources, references = ((toy / f"splits/val.{side}").read_text().splitlines() for side in ("source", "target"))
    score = corpus_bleu(
        [r.text for r in Translator.load(toy, device="cpu").translate(sources, B=1)], [references]
    ).score
    logged = [float(row.split(",")[3]) for row in (toy / "curves.csv").read_text().splitlines()[1:] if row[-1] != ","]
    assert score == pytest.approx(max(logged), abs=0.3) and 30 < score < 90


@pytest.mark.parametrize("model", [[], TRANSFORMER])
def test_a_seed_reproduces_a_run(cli, corpus, tmp_path, model):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert (
            cli("train", *model, *SMALL, "train.epochs=1", "model.dropout=0.1", f"seed={seed}", f"output={name}").code
            == 0
        )
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")
    assert "newest finished run, " + str(tmp_path / "c") in cli("evaluate").err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_resumed_run_equals_an_unbroken_one(cli, corpus, tmp_path, stop):
    recipe = [*TRANSFORMER, *SMALL, "train.epochs=4", "train.check_every=10", "model.dropout=0.1"]
    child = subprocess.Popen(command("train", *recipe), cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    while not (saved := list(tmp_path.glob("runs/*/resume.ckpt"))):
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.01)
    child.send_signal(stop)
    assert "Traceback" not in child.communicate()[1] and child.returncode
    folder = saved[0].parent

    assert "has not finished" in cli("translate", f"checkpoint={folder}").err
    assert "add resume=true" in cli("train", *recipe, f"output={folder}").err
    assert "was started with seed=0" in cli("train", *recipe, "resume=true", "seed=3").err
    assert cli("train", "resume=true", "device=cpu").code == cli("train", *recipe, "output=whole").code == 0
    assert weights(folder) == weights(tmp_path / "whole")
    assert (folder / "curves.csv").read_text() == (tmp_path / "whole/curves.csv").read_text()


def test_nothing_is_overwritten(cli, corpus, toy):
    before = weights(toy)
    for resume in ("false", "true"):
        assert "never overwritten" in cli("train", f"output={toy}", f"resume={resume}").err
    assert "not an empty folder" in cli("train", f"output={corpus}").err
    assert weights(toy) == before


def test_sides_of_different_lengths_are_refused(cli, corpus, tmp_path):
    (corpus / "train.en").write_text("one\ntwo\n")
    done = cli("train", *SMALL)
    assert done.code == 1 and "2 in" in done.err and "200 in" in done.err
    assert not list(tmp_path.glob("runs/*"))


def test_the_mmi_helpers_train_with_the_forward_vocabulary(cli, corpus, toy):
    for role in ("lm", "reverse"):
        assert (
            cli("train", *SMALL, "train.epochs=1", f"data.role={role}", f"data.vocabulary={toy}", f"output={role}").code
            == 0
        )
    translator = Translator.load(toy, anti_lm="lm", reverse="reverse")
    assert (translator.reverse.info.source_lang, translator.reverse.info.target_lang) == ("de", "en")
    assert "anti_lm_weight:0.5|reverse_weight:0.5" in translator.signature()
    assert translator.translate(["The man sees a lamp."])[0].text


@pytest.mark.parametrize(
    "overrides", [["data=toy"], ["data=dialogue"], ["data=files", "data.dir=x"], ["data=multi30k", "recipe=gpu"]]
)
def test_every_config_composes_to_a_valid_recipe(overrides):
    import engine.cli.train  # noqa: F401

    with initialize_config_dir(str(app.CONF), version_base="1.3"):
        recipe = Recipe.from_dict(resolve_values(compose("train", overrides)))
    assert f"data={recipe.data.name}" == overrides[0]
    assert recipe.model.architecture == ("transformer" if "recipe=gpu" in overrides else "gru")


def test_the_download_checks_its_checksums(tmp_path):
    (tmp_path / "a.gz").write_bytes(b"content")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, right = f"http://127.0.0.1:{server.server_port}", {"a.gz": hashlib.sha256(b"content").hexdigest()}
        try:
            with pytest.raises(WidebeamError, match="checksum"):
                multi30k.download(tmp_path / "copy", url, {"a.gz": "0"})
            with pytest.raises(WidebeamError, match=r"404.*data\.dir"):
                multi30k.download(tmp_path / "copy", url, {"b.gz": "0"})
            assert not (tmp_path / "copy").exists()
            (multi30k.download(tmp_path / "copy", url, right) / "a.gz").write_bytes(b"damaged")
            assert (multi30k.download(tmp_path / "copy", url, right) / "a.gz").read_bytes() == b"content"
        finally:
            server.shutdown()
    multi30k.download(tmp_path / "copy", url, right)  # needs no server now


def test_the_pinned_checksums_are_multi30ks():
    assert {
        n: hashlib.sha256(corpus_file(f"multi30k/{n}").read_bytes()).hexdigest() for n in multi30k.SHA256
    } == multi30k.SHA256


@pytest.mark.gpu
@pytest.mark.parametrize("model", [[], TRANSFORMER])
def test_training_in_mixed_precision(corpus, tmp_path, model):
    run("train", *model, *SMALL[:-1], "device=cuda", "output=run", cwd=tmp_path)
    losses = [float(row.split(",")[1]) for row in (tmp_path / "run/curves.csv").read_text().splitlines()[1:]]
    assert losses[-1] < losses[0]
