"""`widebeam-transcribe`."""

import math
import sys
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig
from tqdm import tqdm

from engine.checkpoints.digest import digest, model_digest
from engine.checkpoints.hub import locate
from engine.cli import app, arguments, decoding, speech, transcripts
from engine.cli.config_values import resolve_values, select_fields
from engine.cli.partial import replace_with_lines
from engine.cli.speech_journal import SpeechJournal
from engine.datasets import hotwords
from engine.errors import WidebeamError, check_choice
from engine.io.outputs import appending, claim_file, claim_folder
from engine.io.paths import check_file, check_folder, expanded, is_stream
from engine.runtime.settings import RuntimeSettings
from engine.search.settings import MAX_B
from engine.speech import subtitles
from engine.speech.recordings import Recording, check_installed, recordings
from engine.speech.results import FLAGS, Passage, of_one, recording_flags
from engine.speech.settings import SpeechSettings, beam_settings

if TYPE_CHECKING:
    from engine.transcriber import Transcriber

app.register(
    "transcribe_schema",
    app.schema(
        SpeechSettings,
        RuntimeSettings,
        checkpoint=(str | None, None),
        revision=(str | None, None),
        subfolder=(str | None, None),
        beam=decoding.beam_schema(),
        input=(Any, None),
        output=(str | None, None),
        format=(str | None, None),
        resume=False,
    ),
)


def job(config: DictConfig) -> None:
    values = resolve_values(config)
    output = None if values["output"] in (None, "-") else expanded(values["output"])
    to_folder = output is not None and (values["output"].endswith("/") or output.is_dir())
    values["format"] = values["format"] or transcripts.named_format(None if to_folder else output)
    _check(values)
    audio = _recordings(values["input"])
    if values["format"] in subtitles.FORMATS and len(audio) > 1 and not to_folder:
        raise WidebeamError(f"subtitles need a file for each of the {len(audio)} recordings: add output=FOLDER/")
    inputs = [*(recording.path for recording in audio), decoding.hotwords_file(values)]
    values["hotwords"], summary = hotwords.read(values["hotwords"]), _Summary()
    if output is not None and to_folder:
        check_folder(output)
        with claim_folder(output):
            _to_files(_files_in(output, audio, values), values, summary)
    elif output is not None and not is_stream(output):
        check_file(output, inputs)
        with claim_file(output):
            _to_files({output: audio}, values, summary)
    elif values["resume"]:
        raise WidebeamError("resume=true needs output=FILE, since what went to a stream cannot be read back")
    else:
        check_file(output or Path("/dev/stdout"), inputs)
        passages = _transcribe(_load(values), audio, values)
        with appending(output) as stream, closing(passages):
            for line in transcripts.lines(summary.noting(passages), values["format"], len(audio) > 1):
                stream.write(f"{line}\n".encode())
                stream.flush()
    summary.conclude()


def _check(values: dict[str, Any]) -> None:
    """Refuse what is wrong whatever the model, before anything slow."""
    if values["checkpoint"] is None:
        raise WidebeamError("name a Whisper model, such as checkpoint=openai/whisper-base")
    SpeechSettings(**select_fields(values, SpeechSettings))
    RuntimeSettings(**select_fields(values, RuntimeSettings))
    beam_settings(values["beam"], {"B": MAX_B})
    check_choice("format", values["format"], transcripts.SUFFIXES)
    if values["format"] != "jsonl" and values["beam"]["n_best"] not in (None, 1):
        raise WidebeamError(f"format={values['format']} has room for one hypothesis: add format=jsonl for beam.n_best")
    check_installed()


def _recordings(given: object) -> list[Recording]:
    if given in (None, []):
        raise WidebeamError("name the audio: input=FILE, input=FOLDER or input=[FILE,FILE], or input=- for a pipe")
    names = [str(name) for name in (given if isinstance(given, list) else [given])]
    found = list(recordings(["/dev/stdin" if name == "-" else name for name in names]))
    if not any(recording.path and recording.path.exists() for recording in found):
        raise WidebeamError(f"cannot read {found[0].name}: there is no such file")
    return found


def _files_in(folder: Path, audio: Sequence[Recording], values: dict[str, Any]) -> dict[Path, list[Recording]]:
    """A file for each recording, named after it. The user did not name these files, so none is ever replaced."""
    suffix, files = transcripts.SUFFIXES[values["format"]], dict[Path, list[Recording]]()
    places = [r.path.relative_to(r.folder) if r.path and r.folder else Path(Path(r.name).name) for r in audio]
    stems = Counter(str(place.with_suffix("")).casefold() for place in places)
    for recording, place in zip(audio, places, strict=True):
        stem = place.with_suffix("")
        file = folder / f"{stem if stems[str(stem).casefold()] == 1 else place}{suffix}"
        if file in files:
            raise WidebeamError(f"{files[file][0].name} and {recording.name} would both be written to {file}")
        if file.exists() and not values["resume"]:
            raise WidebeamError(
                f"{file} exists: delete it, or add resume=true to do only the recordings that have none"
            )
        files[file] = [recording]
    if done := [file for file in files if file.exists()]:
        app.log.info(f"Keeping the {len(done)} file(s) that exist")
    return {file: own for file, own in files.items() if not file.exists()}


def _to_files(files: dict[Path, list[Recording]], values: dict[str, Any], summary: "_Summary") -> None:
    journals = [SpeechJournal(file, values["resume"], audio) for file, audio in files.items()]
    transcriber = _load(values)
    model = model_digest(locate(values["checkpoint"], values["revision"], values["subfolder"]))
    given = {key: value for key, value in select_fields(values, SpeechSettings).items() if value is not None}
    given["task"] = transcriber.controls.resolve_task(values["task"])
    settings = f"{transcriber.signature(**values['beam'])} {digest(model, given)}"
    remaining = [recording for journal in journals for recording in journal.remaining(settings)]

    def finish(journal: SpeechJournal) -> None:
        # If nothing could be read there is nothing to say, and an earlier output is better kept.
        if sum("invalid" not in passage.flags for passage in summary.noting(journal.passages())):
            several = len(journal.recordings) > 1
            replace_with_lines(journal.output, transcripts.lines(journal.passages(), values["format"], several))

    with closing(_transcribe(transcriber, remaining, values)) as passages:
        for journal in journals:
            journal.fill(passages, partial(finish, journal))


def _load(values: dict[str, Any]) -> "Transcriber":
    transcriber = speech.load(values | {"checkpoint": [values["checkpoint"]]})
    app.log.info(transcriber.signature(**values["beam"]))
    return transcriber


def _transcribe(
    transcriber: "Transcriber", audio: Sequence[Recording], values: dict[str, Any]
) -> Generator[Passage, None, None]:
    """Yield the passages, while a progress bar counts the seconds of audio."""
    from engine.speech.containers import estimate_duration

    passages = transcriber.transcribe_iter(audio, **select_fields(values, SpeechSettings), **values["beam"])
    on_screen = values["output"] in (None, "-") and sys.stdout.isatty()
    with closing(passages), tqdm(unit="s", unit_scale=True, leave=False, disable=on_screen or None) as bar:
        if not bar.disable:
            lengths = [estimate_duration(recording) for recording in audio]
            bar.reset(None if None in lengths else sum(filter(None, lengths)))
        for _ in audio:
            reached = 0.0
            for passage in of_one(passages):
                bar.update(min(passage.end - reached, (bar.total or math.inf) - bar.n))
                reached = passage.end
                if passage.error:
                    bar.write(passage.error, sys.stderr)
                yield passage


class _Summary:
    """Which recordings had each flag."""

    def __init__(self) -> None:
        self._named: dict[str, list[str]] = {}
        self._count, self._seconds, self._started = 0, 0.0, time.perf_counter()

    def noting(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        seen, spoke = set[str](), False
        for passage in passages:
            seen, spoke = seen | set(passage.flags), spoke or bool(passage.segments)
            if passage.last:
                for flag in recording_flags(seen, spoke):
                    self._named.setdefault(flag, []).append(passage.audio)
                self._count, self._seconds, seen, spoke = self._count + 1, self._seconds + passage.end, set(), False
            yield passage

    def conclude(self) -> None:
        elapsed = time.perf_counter() - self._started
        app.log.info(f"Transcribed {self._seconds:.0f} s in {self._count} recording(s), in {elapsed:.1f} s")
        for flag, names in self._named.items():
            listed = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
            app.log.warning(f"{flag}: {len(names)} recording(s) {FLAGS[flag]} ({listed})")
        if lost := {name for flag in ("invalid", "damaged", "failed") for name in self._named.get(flag, ())}:
            raise WidebeamError(f"{len(lost)} of {self._count} recording(s) could not be transcribed in full")


def main() -> None:
    with app.command():
        if arguments.is_sweep(sys.argv[1:]):
            raise WidebeamError("transcribing has no sweeps: to compare settings, use evaluate.py -m with metric=wer")
        app.run_hydra("transcribe", job)
