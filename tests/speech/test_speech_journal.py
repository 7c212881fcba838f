"""Resuming from the journals in tests/data/speech-1: format speech 1, from runs that were interrupted in b.wav."""

import json
import shutil
import wave

import numpy as np
import pytest

from tests.support.helpers import ROOT

KEYS = ["input=[a.wav,b.wav]", "device=cpu", "vad=false", "retry=false", "beam.B=2", "format=jsonl"]


def write_input(directory):
    """Use integer arithmetic, because the journal has a digest of each file's bytes."""
    for name, seconds in (("a.wav", 3), ("b.wav", 70)):
        with wave.open(str(directory / name), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((np.arange(seconds * 16000, dtype=np.int64) ** 2 % 4001 - 2000).astype("<i2").tobytes())


@pytest.mark.parametrize("sequential", ["false", "true"])
def test_format_1_journal_resumes(cli, whisper_folder, tmp_path, monkeypatch, sequential):
    write_input(tmp_path)
    # The model's files record the version of transformers, so their real digest varies.
    monkeypatch.setattr("engine.cli.transcribe.model_digest", lambda _: "model")
    journal = shutil.copy(ROOT / f"tests/data/speech-1/sequential-{sequential}.partial", tmp_path / "out.jsonl.partial")
    passages = [json.loads(row.split("\t")[2]) for row in journal.read_text().splitlines()[1:]]
    stored = [
        (passage["audio"], segment["start"], segment["hypotheses"][0]["text"], passage["language"])
        for passage in passages
        for segment in passage["segments"]
    ]
    keys = [f"checkpoint={whisper_folder}", *KEYS, f"sequential={sequential}"]

    assert cli("transcribe", *keys, "output=out.jsonl", "resume=true").code == 0

    resumed, uninterrupted = (
        [(row["audio"], row["start"], row["text"], row["language"]) for row in map(json.loads, text.splitlines())]
        for text in ((tmp_path / "out.jsonl").read_text(), cli("transcribe", *keys).out)
    )
    assert 0 < len(stored) < len(resumed)
    assert resumed[: len(stored)] == stored
    assert [row[:3] for row in resumed] == [row[:3] for row in uninterrupted]
