"""LibreTranslate's protocol: `/translate` and `/languages`."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import JSONResponse, Response

from engine.errors import check_choice
from engine.results import Translation
from engine.server.detection import detect_sources
from engine.server.directions import Directions
from engine.server.fields import Fields
from engine.server.gate import Endpoint
from engine.server.texts import TextModel, select_per_text_options


def endpoints(model: TextModel) -> list[Endpoint]:
    directions = Directions(model.translator)
    languages = directions.listing()

    def translate(fields: Fields) -> Response:
        (texts, is_list), source, form = fields.texts("q"), fields.text("source"), fields.text("format") or "text"
        check_choice("format", form, ["text", "html"])
        target, others = fields.text("target"), fields.count("alternatives", 0, 0, model.limits.max_B - 1)
        options: dict[str, Any] = {"split_sentences": True, "protect": True} if form == "html" else {}
        options |= model.options(fields, len(texts), is_list)
        fields.raw("secret")  # LibreTranslate's own page sends it
        fields.finish()
        detections = detect_sources(texts, directions.source_languages) if source == "auto" else None
        sources = [each.language for each in detections] if detections else [source] * len(texts)
        results = _translate_by_source(model, directions, texts, sources, target, options, others + 1)
        columns: dict[str, list[Any]] = {"translatedText": [result.text for result in results]}
        if others or "n_best" in options:
            columns["alternatives"] = list(map(_alternatives, results))
        if detections:
            columns["detectedLanguage"] = [
                {"confidence": round(100 * each.probability), "language": each.language} for each in detections
            ]
        columns["flags"] = [result.flags for result in results]
        return JSONResponse({name: column if is_list else column[0] for name, column in columns.items()})

    return [
        Endpoint("/translate", translate, ("GET", "POST")),
        Endpoint("/languages", lambda _: JSONResponse(languages), ("GET", "POST"), decodes=False, public=True),
    ]


def _translate_by_source(
    model: TextModel,
    directions: Directions,
    texts: list[str],
    sources: Sequence[str | None],
    target: str | None,
    options: dict[str, Any],
    output_count: int,
) -> list[Translation]:
    """Make one call for each distinct language in `sources`, which has an item for each text."""
    language_options = {source: directions.choose(source, target) for source in sources}
    results: dict[int, Translation] = {}
    for source, keywords in language_options.items():
        indices = [index for index, each in enumerate(sources) if each == source]
        group_options = keywords | select_per_text_options(options, indices)
        group_results = model.translate([texts[index] for index in indices], group_options, output_count, indices)
        results |= zip(indices, group_results, strict=True)
    return [results[index] for index in range(len(texts))]


def _alternatives(result: Translation) -> list[str]:
    """The other translations. The first has each sentence's second best, the next its third best, and so on."""
    parts, found = result.segments or [result], []
    for rank in range(1, max(len(part.hypotheses) for part in parts)):
        pieces, done = list[str](), 0
        for part in (part for part in parts if rank < len(part.hypotheses)):
            if (start := result.text.find(part.text, done)) >= 0:
                pieces += result.text[done:start], part.hypotheses[rank].text
                done = start + len(part.text)
        found.append("".join(pieces) + result.text[done:])
    return [text for text in dict.fromkeys(found) if text != result.text]
