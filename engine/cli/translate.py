"""`widebeam-translate`."""

import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig
from tqdm import tqdm

from engine.checkpoints.digest import digest
from engine.cli import app, decoding, formats, records
from engine.cli.config_values import resolve_values
from engine.cli.journal import Journal, Write
from engine.cli.records import Record
from engine.errors import WidebeamError, check_choice
from engine.io.files import iter_lines
from engine.io.outputs import appending, claim_file
from engine.io.paths import check_file, expanded, is_stream, real
from engine.results import MAX_LINE_LENGTH, Line, Translation

if TYPE_CHECKING:
    from engine.translator import Translator

_DOCUMENT_KEYS = ("split_sentences", "protect")

app.register(
    "translate_schema",
    decoding.schema(
        input=(str | None, None),
        output=(str | None, None),
        input_format=(str | None, None),
        format=(str | None, None),
        split_sentences=(bool | None, None),
        protect=(bool | None, None),
        resume=False,
    ),
)


def job(config: DictConfig) -> None:
    values = resolve_values(config)
    decoding.check(values)
    source, output = (None if values[key] in (None, "-") else expanded(values[key]) for key in ("input", "output"))
    for key, path in (("input_format", source), ("format", output)):
        values[key] = values[key] or formats.named_format(path)
        check_choice(key, values[key], formats.FORMATS)
    if values["format"] == "text" and values["beam"]["n_best"] not in (None, 1):
        raise WidebeamError("plain text has room for one translation a line: add format=jsonl for beam.n_best")
    if (values["output"] or "").endswith("/"):
        raise WidebeamError(f"output={values['output']} is a folder: name a file")
    lists = values["glossary"], values["allowed"], decoding.hotwords_file(values)
    check_file(output or Path("/dev/stdout"), [source or Path("/dev/stdin"), *lists])
    file = None if output is None or is_stream(output) else output
    if values["resume"] and file is None:
        raise WidebeamError("resume=true needs output=FILE, since what went to a stream cannot be read back")
    # A file can be read twice, so its faults are found before any work is done. A pipe can't.
    total = _survey(source, values) if source and not is_stream(source) else None

    with claim_file(file) if file else nullcontext():
        journal = Journal(file, values["resume"]) if file else None
        values["checkpoint"] = decoding.checkpoints(values["checkpoint"])
        translator = decoding.load(values)
        values |= {"glossary_file": values["glossary"], "glossary": decoding.glossary(values, translator)}
        values["allowed"] = decoding.catalogue(values)
        signature = translator.signature(**values["beam"])
        app.log.info(signature)
        summary, unread, done = decoding.FlagSummary(), Counter[str](), 0
        remaining = _counting_failures(_read(source, values), unread)
        if journal:
            for done, flags in enumerate(journal.begin(signature, _identity(values), values, remaining), 1):
                summary.add(done, flags)
        with journal.writer() if journal else _stream_writer(output) as write:
            _translate(translator, remaining, values, write, summary, done, total)
    _conclude(summary, unread["too_long"], translator.info.max_source)


def _read(source: Path | None, values: dict[str, Any]) -> Iterator[Record]:
    lines = iter_lines(source, values["encoding"])
    if values["input_format"] == "jsonl":
        return records.from_jsonl(lines, str(source or "standard input"))
    return records.from_text(lines)


def _counting_failures(given: Iterator[Record], flags: Counter[str]) -> Iterator[Record]:
    for record in given:
        flags.update(record.failure.flags if record.failure else ())
        yield record


def _survey(source: Path, values: dict[str, Any]) -> int:
    """Count the lines, and refuse an input that is wrong as a whole."""
    count, required, has_text, refusal = 0, False, False, None
    for count, record in enumerate(_read(source, values), 1):
        required = required or bool(record.line.required)
        if record.failure and "invalid" in record.failure.flags:
            refusal = refusal or records.not_jsonl(str(source), count, record.failure.error)
        elif record.failure or record.line.text:
            has_text = True
    if refusal and not has_text:
        raise refusal
    decoding.check(values, required)
    return count


def _identity(values: dict[str, Any]) -> str:
    """Unset keys are left out, so that a release with more keys can still resume the run."""
    keys = {key: values[key] for key in ("format", *_DOCUMENT_KEYS) if values[key] is not None}
    return digest(keys, decoding.identity(values))


@contextmanager
def _stream_writer(output: Path | None) -> Iterator[Write]:
    with appending(output) as stream:

        def write(record: Record, flags: Sequence[str], text: str) -> None:
            stream.write(f"{text}\n".encode())
            stream.flush()

        yield write


def _translate(
    translator: "Translator",
    remaining: Iterator[Record],
    values: dict[str, Any],
    write: Write,
    summary: decoding.FlagSummary,
    done: int,
    total: int | None,
) -> None:
    waiting: deque[Record] = deque()

    def lines() -> Iterator[Line]:
        for record in remaining:
            waiting.append(record)
            yield record.line  # blank for a failed record, which so keeps its place

    options = {
        key: values[key] for key in (*_DOCUMENT_KEYS, "truncate", "glossary", "allowed", "hotwords", "hotword_bonus")
    }
    results = translator.translate_iter(lines(), **options, **values["beam"])
    on_screen = values["output"] is None and sys.stdout.isatty()
    started, number = time.perf_counter(), done
    unused: list[str] = []
    with tqdm(results, total=total, initial=done, unit="line", leave=False, disable=on_screen or None) as bar:
        for number, result in enumerate(bar, done + 1):
            record = waiting.popleft()
            result = record.failure or result
            write(record, result.flags, formats.as_line(result, record.fields, values["format"]))
            summary.add(number, result.flags)
            for note in _notes(result):
                bar.write(f"line {number} {note}", sys.stderr)
            unused = list(dict.fromkeys([*unused, *record.fields]))[:10]
    app.log.info(f"Translated {number - done} line(s) in {time.perf_counter() - started:.1f} s")
    if unused:  # one of them may be a misspelt instruction
        fate = "were copied to the output" if values["format"] == "jsonl" else "are kept only with format=jsonl"
        app.log.info(f"The input's other fields ({', '.join(map(repr, unused))}) {fate}")


def _notes(result: Translation) -> Iterator[str]:
    if result.error:
        yield f"is left empty: {result.error}"
    elif "too_long" in result.flags:
        yield "is over the source limit, and is left empty"
    yield from (f"lacks the required term {term!r}" for term in result.missing_terms)


def _conclude(summary: decoding.FlagSummary, unread: int, max_source: int) -> None:
    """`unread` of the `too_long` lines have too many characters to be read, which no setting changes."""
    for line in summary.lines():
        app.log.warning(line)
    causes = []
    if count := summary.counts["failed"]:
        causes.append(f"{count} line(s) that could not be decoded")
    if count := summary.counts["invalid"]:
        causes.append(f"{count} invalid line(s)")
    advice = ""
    if unread:
        causes.append(f"{unread} line(s) over the limit of {MAX_LINE_LENGTH:,} characters")
        advice += ". Break such long lines up in the input"
    if (count := summary.counts["too_long"] - unread) > 0:
        causes.append(f"{count} line(s) over the limit of {max_source} tokens")
        advice += ". truncate=true cuts lines of too many tokens, and max_source_len= raises that limit where it can"
    if causes:
        raise WidebeamError(f"{' and '.join(causes)} were left empty; all others are translated{advice}")


def main() -> None:
    written: set[Path] = set()  # under -m, by the jobs so far

    def job_with_own_output(config: DictConfig) -> None:
        if config.output not in (None, "-") and not is_stream(expanded(config.output)):
            if (file := real(config.output)) in written:
                raise WidebeamError(
                    f"{config.output} holds an earlier job of this sweep: "
                    "give each job its own file, as in 'output=out.${beam.B}.txt'"
                )
            written.add(file)
        job(config)

    decoding.run(lambda: app.run_hydra("translate", job_with_own_output))
