"""From the model's output for a segment to a text with each span in it exactly once, whatever the model did."""

from collections.abc import Iterator, Sequence

from engine.documents.segments import LETTER, STAND_IN, TAG, Segment, Span
from engine.documents.spans import CLOSING, OPENING
from engine.documents.tag_alignment import add_missing


def restore(output: str, segment: Segment, guides: Sequence[str], prefix: str | None = None) -> tuple[str, bool]:
    """The text, and whether the place of a span in it is a guess. There is a guide for each of `placement.elements`."""
    if not segment.spans:
        return output, False
    spans, hidden = segment.spans, segment.hide(prefix or "")
    if prefix and output.startswith(hidden):  # the prefix stays as given, with the spans that it holds
        output, used = output.removeprefix(hidden), STAND_IN.findall(hidden)
        spans = {name: span for name, span in spans.items() if name not in used}
    else:
        prefix = ""
    output, guessed = _drop_extra(output, segment, spans), False
    present = set(STAND_IN.findall(output))
    if missing := [name for name in spans if name not in present]:
        output, guessed = add_missing(output, segment, missing, guides)
    texts, names = _cut(output, spans)
    if _nesting(names, spans) != _nesting(list(spans), spans):
        tags = (name for name, span in spans.items() if TAG.search(span.kinds))
        names, guessed = [next(tags) if TAG.search(spans[name].kinds) else name for name in names], True
    restored = "".join(_spaced(texts, [spans[name] for name in names]))
    return prefix + restored if prefix else restored.strip(" "), guessed


def _drop_extra(output: str, segment: Segment, spans: dict[str, Span]) -> str:
    """Remove the stand-ins that the model repeated or made up."""
    unseen = {name for name, span in spans.items() if span.shown}
    first, *pieces = STAND_IN.split(output)
    kept = [first]
    for name, text in zip(pieces[::2], pieces[1::2], strict=True):
        if name in unseen or name in segment.taken:
            unseen.discard(name)
            kept.append(name + text)
        else:
            kept[-1] = (kept[-1] if LETTER.match(text) else kept[-1].removesuffix(" ")) + text
    return "".join(kept)


def _cut(output: str, spans: dict[str, Span]) -> tuple[list[str], list[str]]:
    """The stand-ins in the order of the output, and the texts around them."""
    texts, names, done = [], [], 0
    for match in STAND_IN.finditer(output):
        if match[0] in spans:
            texts.append(output[done : match.start()])
            names.append(match[0])
            done = match.end()
    return [*texts, output[done:]], names


def _nesting(names: Sequence[str], spans: dict[str, Span]) -> object:
    """A value that describes how the tags nest when the spans come in this order. Swapping whole elements keeps it."""
    pairs = set()
    stack: list[tuple[str, str, int]] = []
    for tag in ((kind, name, index) for name in names for index, kind in enumerate(TAG.findall(spans[name].kinds))):
        if tag[0] == CLOSING and stack and stack[-1][0] == OPENING:
            pairs.add((stack.pop(), tag, *stack[-1:]))
        else:
            stack.append(tag)
    return pairs, stack


def _spaced(texts: list[str], spans: Sequence[Span]) -> Iterator[str]:
    """Alternate the texts and the spans. Spaces go where the source had none, and come where words would touch."""
    for before, text, after in zip([None, *spans], texts, [*spans, None], strict=True):
        if before and after and text in ("", " ", "  ", "-"):
            hyphen = text == "-" and before.right.takes_hyphen and after.left.takes_hyphen
            text = "-" if hyphen else "" if before.right.joined or after.left.joined else " "
        else:
            text = before.right.meet(text) if before else text
            text = after.left.meet(text[::-1])[::-1] if after else text
        yield text + (after.text if after else "")
