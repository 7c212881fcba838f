"""From a user's lines to the segments that the model translates, and from their results back to one for each line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from engine.documents.restoring import restore
from engine.documents.segments import STAND_IN, Segment
from engine.documents.spans import FOREIGN
from engine.documents.splitter import Document, Splitter
from engine.documents.tag_alignment import elements
from engine.languages.characters import has_no_content, visible
from engine.pipeline.job_group import JobGroup
from engine.pipeline.lines import Pipeline, Progress, Started
from engine.results import MAX_LINE_LENGTH, Line, Translation, in_order, joined
from engine.search.settings import BeamSettings

_COPY = 0.5  # An output that repeats more than this share of its source's words is not a translation.


@dataclass(slots=True)
class Entry:
    """One of the user's lines."""

    line: Line
    document: Document | None  # None: it goes to the model as it is
    flags: tuple[str, ...]


@dataclass(slots=True)
class Protected:
    """A segment that has spans."""

    segment: Segment
    place: int  # among the lines that the model translates
    prefix: str | None  # the target prefix, before stand-ins were put into it
    contents: list[str]  # the text inside each element. Its translation shows where to put the element's tags.


@dataclass(frozen=True)
class StartedDocuments:
    entries: list[Entry | None]  # None for a line that goes to the model as it is, with no flag
    protected: list[Protected]
    started: Started
    guides: Started | None
    call: JobGroup


@dataclass(frozen=True)
class Documents:
    """The stage around `Pipeline`, which knows only lines that the model takes whole."""

    pipeline: Pipeline
    greedy: BeamSettings  # for the guides, which need only be good enough to find words by
    splitter: Splitter | None  # None: neither splitting nor protection is on
    drop_invisible: bool

    def start(self, lines: Sequence[Line], line_numbers: Sequence[int], call: JobGroup) -> StartedDocuments:
        """The numbers are the user's, for messages."""
        entries, protected, numbers = list[Entry | None](), [], []
        as_it_is = self.splitter is None and not self.drop_invisible
        parts: list[Line] = []
        for number, line in zip(line_numbers, lines, strict=True):
            if as_it_is and len(line.text) <= MAX_LINE_LENGTH:
                entries.append(None)
                parts.append(line)
                numbers.append(number)
                continue
            entry = self._entry(line)
            entries.append(entry if entry.document is not None or entry.flags else None)
            if entry.document is None:
                parts.append(entry.line)
                numbers.append(number)
                continue
            for segment in entry.document.segments:
                if segment.spans:
                    contents = [element.text for element in elements(segment)]
                    protected.append(Protected(segment, len(parts), entry.line.target_prefix, contents))
                parts.append(self._part(segment, entry.line))
                numbers.append(number)
        started, guides = self.pipeline.start(parts, numbers, call), None
        if contents := [text for each in protected for text in each.contents]:
            guides = self._guiding.start(list(map(Line, contents)), [numbers[0]] * len(contents), call)
        return StartedDocuments(entries, protected, started, guides, call)

    @property
    def _guiding(self) -> Pipeline:
        return replace(self.pipeline, beam=self.greedy, rankings=[self.greedy.ranking], glossary=None, reranker=None)

    def _entry(self, line: Line) -> Entry:
        text = line.text
        if len(text) > MAX_LINE_LENGTH:
            if not self.pipeline.truncate:
                return Entry(Line(""), None, ("too_long",))
            return replace(self._entry(line._replace(text=text[:MAX_LINE_LENGTH])), flags=("truncated",))
        if self.drop_invisible and not text.isprintable():
            line = line._replace(text=visible(text))
        if self.splitter is None or has_no_content(line.text):
            return Entry(line, None, ())
        if line.target_prefix or line.required:
            document = self.splitter.whole(line.text, line.target_prefix, line.required)
            if prefix := line.target_prefix:  # it may repeat the list mark that is copied in front of it
                mark = document.copied[0].lstrip()
                line = line._replace(target_prefix="" if mark.startswith(prefix) else prefix.removeprefix(mark))
        else:
            document = self.splitter.apart(line.text)
        return Entry(line, document, ("unknown",) * document.foreign)

    def _part(self, segment: Segment, line: Line) -> Line:
        """A segment with the line's instructions, which must speak of stand-ins as the segment does."""
        if not (line.target_prefix or line.required or segment.spans):
            return Line(segment.source)
        assert self.splitter
        required = [segment.hide(term) for term in (*line.required, *self._apply_glossary(segment))]
        # A term that can't be spelt, but that the source holds, reaches the output by being copied.
        required = [term for term in required if term not in line.text or self.splitter.alphabet.spells(term)]
        return Line(segment.source, line.target_prefix and segment.hide(line.target_prefix), required)

    def _apply_glossary(self, segment: Segment) -> list[str]:
        """The glossary's terms that `Pipeline` won't find, since a word of theirs has become a stand-in.

        Where a span is exactly such a term, its translation is copied in its place.
        """
        glossary = self.pipeline.glossary
        foreign = {name: span for name, span in segment.spans.items() if FOREIGN in span.kinds}
        if not glossary or not foreign:
            return []
        for name, span in foreign.items():
            found = glossary.find(span.text)
            if len(found) == 1 and found not in (glossary.find(span.text[1:]), glossary.find(span.text[:-1])):
                segment.spans[name] = replace(span, text=found[0].removesuffix("*"))
        seen = glossary.find(segment.source)
        written = segment.fill(segment.source, [name for name, span in foreign.items() if segment.spans[name] is span])
        return [term for term in glossary.find(written) if term not in seen]

    def finish(self, work: StartedDocuments, progress: Progress | None = None) -> list[list[Translation]]:
        """Per ranking, the result of each line."""
        results = self.pipeline.finish(work.started, progress)
        self._retry_untranslated(work, results)
        guides = self._guiding.finish(work.guides)[0] if work.guides else []
        for translations in results:
            unused = iter(guides)
            for each in work.protected:
                _restore(translations[each.place], each, list(islice(unused, len(each.contents))))
        return [list(_assemble(work.entries, iter(translations))) for translations in results]

    def _retry_untranslated(self, work: StartedDocuments, results: list[list[Translation]]) -> None:
        """A stand-in can make a model copy a sentence instead of translating it. Give it those again with none."""
        lines, numbers = work.started.lines, work.started.numbers
        failed = [
            each
            for each in work.protected
            if each.segment.shown
            and not each.prefix
            and not any(map(STAND_IN.search, lines[each.place].required))
            and any(each.segment.untranslated(translations[each.place].text) > _COPY for translations in results)
        ]
        if not failed:
            return
        bare = [lines[each.place]._replace(text=each.segment.bare) for each in failed]
        started = replace(self.pipeline, glossary=None).start(bare, [numbers[each.place] for each in failed], work.call)
        for translations, retries in zip(results, self.pipeline.finish(started), strict=True):
            for each, second in zip(failed, retries, strict=True):
                first = translations[each.place]
                first.evaluations = second.evaluations = first.evaluations + second.evaluations
                before, after = (each.segment.untranslated(attempt.text) for attempt in (first, second))
                # Where the second is not far better, the stand-ins were not the cause, and the first has their places.
                if before > _COPY and second.text and after < before / 2:
                    translations[each.place] = second


def _restore(translation: Translation, protected: Protected, guides: list[Translation]) -> None:
    segment, texts = protected.segment, [guide.text for guide in guides]
    translation.evaluations += sum(guide.evaluations for guide in guides)
    translation.missing_terms = tuple(segment.fill(term, segment.spans) for term in translation.missing_terms)
    for rank, hypothesis in enumerate(translation.hypotheses):
        hypothesis.text, guessed = restore(hypothesis.text, segment, texts, protected.prefix)
        if rank == 0:
            translation.text = hypothesis.text
            translation.flags += ("span_guessed",) * guessed


def _assemble(entries: list[Entry | None], translations: Iterator[Translation]) -> Iterator[Translation]:
    for entry in entries:
        if entry is None:
            yield next(translations)
            continue
        document = entry.document
        if document is None:
            result = next(translations)
        elif not document.segments:
            result = Translation(document.join([]))
        elif len(document.segments) > 1:
            parts = list(islice(translations, len(document.segments)))
            result = joined(parts, document.join([part.text for part in parts]))
        else:
            result = next(translations)
            for hypothesis in result.hypotheses:
                hypothesis.text = document.join([hypothesis.text])
            if result.hypotheses:
                result.text = result.hypotheses[0].text
            elif not result.flags:  # the tokeniser made nothing of it
                result.text = document.join([""])
        if entry.flags:
            result.flags = in_order({*entry.flags, *result.flags})
        yield result
