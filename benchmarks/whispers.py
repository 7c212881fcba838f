"""The other engines for Whisper, on the same weights as ours, and the recordings that all are given."""

import json
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from safetensors.torch import load_file

from benchmarks.common import data_folder
from benchmarks.engines import converted
from benchmarks.peers.process import create_peer
from benchmarks.peers.whisper import FasterWhisperAdapter
from engine import Transcriber
from engine.checkpoints.hub import locate
from engine.io.files import read_lines
from engine.speech.audio import Reader, Samples
from engine.speech.decoding import WindowInput, WindowOutput
from engine.speech.recordings import RATE, recordings
from engine.speech.tasks import Task, results_of

# From the hub's names for the weights to openai-whisper's.
_RENAMED = {
    r"^model\.": "", "layers": "blocks", "self_attn_layer_norm": "attn_ln", "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln", "self_attn": "attn", "encoder_attn": "cross_attn", "q_proj": "query", "k_proj": "key",
    "v_proj": "value", "out_proj": "out", "fc1": "mlp.0", "fc2": "mlp.2", "embed_tokens": "token_embedding",
    "embed_positions.weight": "positional_embedding", "encoder.layer_norm": "encoder.ln_post", "layer_norm": "ln",
}  # fmt: skip


def clips() -> tuple[list[Path], list[str]]:
    """The clips of LJ Speech, and what is said in each."""
    folder = data_folder() / "speech"
    rows = [line.split("\t") for line in read_lines(folder / "transcripts.tsv")[1:]]
    return [folder / name for name, _ in rows], [text for _, text in rows]


def samples_of(audio: Any) -> list[Samples]:
    return [np.concatenate(list(Reader(recording))) for recording in recordings(audio)]


def write_audio(
    path: Path, parts: Iterable[Samples], codec: str = "flac", rate: int = RATE, layout: str = "mono"
) -> Path:
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream: Any = container.add_stream(codec, rate=rate, layout=layout)
        written = 0
        for part in parts:
            frame = av.AudioFrame.from_ndarray(part[None], "flt", "mono")
            frame.rate, frame.pts, written = RATE, written, written + len(part)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def noise(count: int, seed: int) -> Samples:
    """White, pink or brown, from faint to as loud as speech."""
    random = np.random.default_rng(seed)
    spectrum = np.fft.rfft(random.standard_normal(count))
    samples = np.fft.irfft(spectrum / (np.arange(len(spectrum)) + 100.0) ** (seed % 3 / 2), count)
    return (samples / samples.std() * 10 ** random.uniform(-3, -1)).astype(np.float32)


def music(count: int, seed: int) -> Samples:
    """A synthetic tune with vibrato, over held chords."""
    random, clock = np.random.default_rng(seed), np.arange(count) / RATE
    samples, beat = np.zeros(count), random.uniform(0.25, 0.6)
    for lowest, length in ((262, beat), (131, 4 * beat), (165, 4 * beat)):
        notes = random.choice([0, 2, 4, 7, 9, 12], int(clock[-1] / length) + 1)[(clock / length).astype(int)]
        phase = 2 * np.pi * np.cumsum(lowest * 2 ** (notes / 12) * (1 + 0.01 * np.sin(35 * clock))) / RATE
        samples += sum(np.sin(k * phase) / k for k in range(1, 7)) * np.exp(-2 * (clock / length % 1))
    return (0.08 * samples).astype(np.float32)


def answers(transcriber: Transcriber, windows: Sequence[Samples], **options: Any) -> list[WindowOutput]:
    """Our counterpart of openai-whisper's `decode`: one search of each window, with its timestamps still in it."""
    pipeline = transcriber.pipeline([options.pop("alpha", None)], options)

    def task(samples: Samples) -> Task:
        features = pipeline.spectrograms.of_window(samples)
        question = WindowInput(0, lambda: features, pipeline.decoder.speech.language, pipeline.prompt)
        yield (yield from pipeline.decoder.attempt(question, 0.0, 0, {}))

    return list(results_of(map(task, windows), transcriber.engine, 16))


def openai_model(checkpoint: str) -> Any:
    """The hub's weights in openai-whisper's own classes."""
    from whisper.model import ModelDimensions, Whisper

    folder, weights = locate(checkpoint), {}
    config = json.loads((folder / "config.json").read_bytes())
    for name, weight in load_file(folder / "model.safetensors").items():
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        weights[name] = weight
    encoder, decoder = (
        (
            config[f"max_{text}_positions"],
            config["d_model"],
            config[f"{side}_attention_heads"],
            config[f"{side}_layers"],
        )
        for text, side in (("source", "encoder"), ("target", "decoder"))
    )
    model = Whisper(ModelDimensions(config["num_mel_bins"], *encoder, config["vocab_size"], *decoder))
    model.load_state_dict(weights)
    return model.eval()


class FasterWhisper:
    """Its batched pipeline, on a converted checkpoint. `make peers` installs it where this Python has no build."""

    def __init__(self, checkpoint: str, device: str, precision: str, workers: int = 1, threads: int = 0) -> None:
        folder = converted(str(source := locate(checkpoint)))
        shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
        bins = json.loads((source / "config.json").read_bytes())["num_mel_bins"]
        (folder / "preprocessor_config.json").write_text(json.dumps({"feature_size": bins}))
        self._peer = create_peer(FasterWhisperAdapter, str(folder), device, precision, workers, threads)

    def transcribe(self, paths: Sequence[Path], batch: int, timestamps: bool = False) -> list[Any]:
        """The segments of one long recording; or of short clips, which are joined so that they can share batches."""
        parts = samples_of(paths)  # its own reader does not work with PyAV 19
        ends = np.cumsum([len(part) for part in parts]) / RATE
        places = [{"start": end - len(part) / RATE, "end": end} for part, end in zip(parts, ends, strict=True)]
        parts += [np.zeros(RATE, np.float32)] * (len(paths) > 1)  # or rounding may put the last end past the audio
        options = {"language": "en", "beam_size": 5, "batch_size": batch, "without_timestamps": not timestamps}
        options["clip_timestamps"] = places if len(paths) > 1 else None
        return [SimpleNamespace(text=text) for text in self._peer(np.concatenate(parts), options)]


def normalised(text: str) -> str:
    """Whisper's normalisation would drop words in brackets, but in these transcripts they are spoken."""
    from whisper_normalizer.english import EnglishTextNormalizer

    return str(EnglishTextNormalizer()(re.sub("[()]", "", text)))


def error_rate(reference: str, text: str) -> float:
    """In percent of the words, after Whisper's normalisation."""
    import jiwer

    return 100 * float(jiwer.wer(normalised(reference), normalised(text)))
