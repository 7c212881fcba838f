"""A text of several paragraphs that has a target prefix or required terms.

A line with instructions goes to the model whole, but a model that is given several paragraphs drops some. So each
paragraph becomes a line. The first gets the prefix, and a term that none has goes where it costs the least.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from engine.languages.words import has_term
from engine.pipeline.documents import Documents, StartedDocuments
from engine.pipeline.job_group import JobGroup
from engine.pipeline.lines import Progress
from engine.results import MAX_LINE_LENGTH, Line, Translation, in_order, joined


@dataclass(frozen=True)
class Divided:
    first: int  # the place of its first paragraph among the lines that are translated
    number: int
    paragraphs: list[Line]
    terms: Sequence[str]


@dataclass(frozen=True)
class StartedParagraphs:
    documents: StartedDocuments
    divided: list[Divided]


def start(stage: Documents, lines: Iterable[Line], first_number: int, call: JobGroup) -> StartedParagraphs:
    parts, numbers, divided = list[Line](), list[int](), []
    for number, line in enumerate(lines, first_number):
        if (line.target_prefix or line.required) and len(paragraphs := _divide(stage, line)) > 1:
            divided.append(Divided(len(parts), number, paragraphs, list(dict.fromkeys(line.required))))
            parts += paragraphs
            numbers += [number] * len(paragraphs)
        else:
            parts.append(line)
            numbers.append(number)
    if any(each.terms for each in divided):
        stage.pipeline.beam.check_required()
    return StartedParagraphs(stage.start(parts, numbers, call), divided)


def _divide(stage: Documents, line: Line) -> list[Line]:
    prefix_has_breaks = len((line.target_prefix or "").splitlines()) > 1  # so it is about several paragraphs
    if stage.splitter is None or prefix_has_breaks or len(line.text) > MAX_LINE_LENGTH:
        return [line]
    first, *others = stage.splitter.paragraphs(line.text)
    return [Line(first, line.target_prefix), *map(Line, others)]


def finish(stage: Documents, work: StartedParagraphs, progress: Progress | None = None) -> list[list[Translation]]:
    """Per ranking, the result of each line."""
    results = stage.finish(work.documents, progress)
    for translations, ranking in zip(results, stage.pipeline.rankings, strict=True):
        for each in reversed(work.divided):
            alone = replace(stage, pipeline=replace(stage.pipeline, rankings=[ranking]))
            places = slice(each.first, each.first + len(each.paragraphs))
            translations[places] = [_with_terms(alone, each, translations[places], work.documents.call)]
    return results


def _with_terms(stage: Documents, divided: Divided, parts: list[Translation], call: JobGroup) -> Translation:
    for term in divided.terms:
        if any(has_term(part.text, term) for part in parts):
            continue
        trials = [
            line._replace(required=[term, *(other for other in divided.terms if has_term(part.text, other))])
            for line, part in zip(divided.paragraphs, parts, strict=True)
        ]
        (steered,) = stage.finish(stage.start(trials, [divided.number] * len(trials), call))
        losses = {
            place: old.hypotheses[0].log_prob - new.hypotheses[0].log_prob
            for place, (old, new) in enumerate(zip(parts, steered, strict=True))
            if old.hypotheses and new.hypotheses and not new.missing_terms
        }
        if losses:
            cheapest = min(losses, key=losses.__getitem__)
            parts[cheapest] = steered[cheapest]
    whole = joined(parts, "".join(part.text for part in parts))
    if whole.hypotheses and (missing := [term for term in divided.terms if not has_term(whole.text, term)]):
        whole.missing_terms += tuple(missing)
        whole.flags = in_order({*whole.flags, "missing_term"})
    return whole
