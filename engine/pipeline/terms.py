"""A line's own instructions, which are its target prefix and its required terms: from text to tokens, and the check."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from engine.datasets.glossary import MAX_TERM_LENGTH, MAX_TERMS
from engine.errors import WidebeamError
from engine.languages.words import has_term
from engine.pipeline import automata, inputs, prefixes, prompts
from engine.results import Line, Translation
from engine.search.phrases import Phrase
from engine.search.requests import LoadedModel, Request
from engine.search.settings import BeamSettings
from engine.tokenization.token_bytes import Spellings
from engine.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def request(source: Sequence[int], line: Line, number: int, loaded: LoadedModel, beam: BeamSettings) -> Request:
    """The search request for one line. A `WidebeamError` from here flags just this line as `invalid`."""
    if not (line.target_prefix or line.required):
        return inputs.request(source, (), (), beam, loaded.info)
    spellings, prefix = loaded.spellings, line.target_prefix or ""
    space = " " * bool(prefix and prompts.wants_space(source, spellings.tokenizer, loaded.info))
    tokens = prefixes.usual_tokens(space + prefix, spellings.tokenizer) if prefix else []
    if spellings.tokenizer.unk in tokens:
        raise WidebeamError(f"the vocabulary can't spell the target prefix {prefix!r}")
    all_forced = inputs.request(source, tokens, _phrases(line.required, number, spellings), beam, loaded.info)
    if not tokens:
        return all_forced
    if prefix[-1].isspace():
        return replace(all_forced, openings=prefixes.new_word(spellings))
    unforced, openings = prefixes.open_end(tokens, beam.lanes == beam.B, spellings)
    forced = all_forced.forced[: len(all_forced.forced) - unforced]
    return replace(all_forced, forced=forced, openings=openings, unforced=unforced)


def _phrases(required: Sequence[str], number: int, spellings: Spellings) -> list[Phrase]:
    terms, phrases = list(dict.fromkeys(required)), []
    if len(terms) > MAX_TERMS or max(map(len, terms), default=0) > MAX_TERM_LENGTH:
        raise WidebeamError(f"a sentence may have {MAX_TERMS} required terms, of up to {MAX_TERM_LENGTH} characters")
    for term in terms:
        if phrase := automata.phrase(term, spellings):
            phrases.append(phrase)
        else:
            log.warning("line %d: the vocabulary can't spell the required term %r", number, term)
    return phrases


def check(translation: Translation, line: Line, tokenizer: Tokenizer) -> None:
    """The promises are about text, so they are completed and checked on the text."""
    if line.target_prefix and translation.hypotheses:
        for hypothesis in translation.hypotheses:
            hypothesis.text = prefixes.as_typed(hypothesis.text, line.target_prefix, tokenizer)
        translation.text = translation.hypotheses[0].text
    translation.missing_terms = tuple(t for t in dict.fromkeys(line.required) if not has_term(translation.text, t))
    translation.flags += ("missing_term",) * bool(translation.missing_terms)
