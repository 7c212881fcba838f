"""A small English-to-German grammar, so that everything runs without a download.

German adds what English lacks: articles and adjectives agree in gender and case, a fronted phrase pushes the subject
behind the verb, and "because" sends the verb to the end. Most phrases also have several translations, drawn at random.
The likeliest one is a single wording, while the others share a first word that is likelier still. Greedy search takes
that word and then has to guess; a beam finds the likeliest whole. The wordings differ in length, so α matters too.
"""

import random

# English: German, gender
_PEOPLE = {
    "baker": ("Bäcker", "m"), "teacher": ("Lehrer", "m"), "man": ("Mann", "m"), "gardener": ("Gärtner", "m"),
    "woman": ("Frau", "f"), "doctor": ("Ärztin", "f"), "aunt": ("Tante", "f"), "painter": ("Malerin", "f"),
    "child": ("Kind", "n"), "girl": ("Mädchen", "n"),
}  # fmt: skip
_THINGS = {
    "table": ("Tisch", "m"), "key": ("Schlüssel", "m"), "coat": ("Mantel", "m"), "basket": ("Korb", "m"),
    "lamp": ("Lampe", "f"), "bag": ("Tasche", "f"), "clock": ("Uhr", "f"), "bottle": ("Flasche", "f"),
    "book": ("Buch", "n"), "boat": ("Boot", "n"), "picture": ("Bild", "n"), "bicycle": ("Fahrrad", "n"),
}  # fmt: skip
_OF_PEOPLE = {"young": "jung", "tall": "groß", "clever": "klug", "kind": "nett"}
_OF_THINGS = {"small": "klein", "new": "neu", "red": "rot", "heavy": "schwer", "green": "grün"}
_VERBS = {
    "buys": "kauft", "finds": "findet", "sees": "sieht", "carries": "trägt", "needs": "braucht",
    "sells": "verkauft", "hides": "versteckt", "paints": "malt", "fetches": "holt", "loses": "verliert",
}  # fmt: skip

# (English article, case): the article and the adjective's ending, by gender
_FORMS = {
    ("the", "nominative"): {"m": ("der", "e"), "f": ("die", "e"), "n": ("das", "e")},
    ("the", "accusative"): {"m": ("den", "en"), "f": ("die", "e"), "n": ("das", "e")},
    ("a", "nominative"): {"m": ("ein", "er"), "f": ("eine", "e"), "n": ("ein", "es")},
    ("a", "accusative"): {"m": ("einen", "en"), "f": ("eine", "e"), "n": ("ein", "es")},
}

_WEIGHTS = (0.40, 0.20, 0.20, 0.20)
_TIMES = {
    "at dawn": ("ganz früh am Morgen", "bei Tagesanbruch", "bei Sonnenaufgang", "bei Morgengrauen"),
    "often": ("immer wieder einmal", "sehr oft", "sehr häufig", "sehr regelmäßig"),
    "today": ("im Laufe des Tages", "heute", "heute noch", "heute schon"),
    "late at night": ("mitten in der Nacht", "spät nachts", "spät abends", "spät um Mitternacht"),
    "now": ("jetzt", "in diesem Moment", "in dem Augenblick", "in dieser Minute"),
}
_PLACES = {
    "outside": ("unter freiem Himmel", "dort draußen", "dort im Freien", "dort außen"),
    "nearby": ("gleich um die Ecke", "ganz nah", "ganz dicht dabei", "ganz in der Nähe"),
    "downtown": ("im Zentrum der Stadt", "in der Innenstadt", "in Stadtmitte", "in zentraler Lage"),
    "at home": ("daheim", "zu Hause", "zu Haus", "zu Hause im Zimmer"),
}

Pair = tuple[str, str]


def _noun_phrase(rng: random.Random, nouns: dict[str, Pair], adjectives: dict[str, str], case: str) -> Pair:
    article, noun = rng.choice(["the", "a"]), rng.choice(list(nouns))
    german, gender = nouns[noun]
    determiner, ending = _FORMS[article, case][gender]
    if rng.random() < 0.6:
        return f"{article} {noun}", f"{determiner} {german}"
    adjective = rng.choice(list(adjectives))
    return f"{article} {adjective} {noun}", f"{determiner} {adjectives[adjective]}{ending} {german}"


def _adverbial(rng: random.Random, phrases: dict[str, tuple[str, str, str, str]], share: float) -> Pair:
    if rng.random() > share:
        return "", ""
    english = rng.choice(list(phrases))
    return english, rng.choices(phrases[english], _WEIGHTS)[0]


def _clause(rng: random.Random, subordinate: bool) -> Pair:
    who, wer = _noun_phrase(rng, _PEOPLE, _OF_PEOPLE, "nominative")
    what, was = _noun_phrase(rng, _THINGS, _OF_THINGS, "accusative")
    when, wann = _adverbial(rng, _TIMES, 0.3 if subordinate else 0.8)
    where, wo = _adverbial(rng, _PLACES, 0.3 if subordinate else 0.7)
    verb = rng.choice(list(_VERBS))
    english, german = [who, verb, what, where, when], [wer, _VERBS[verb], wann, wo, was]
    if subordinate:
        german = [wer, wann, wo, was, _VERBS[verb]]
    elif when and rng.random() < 0.3:
        english, german = [when, who, verb, what, where], [wann, _VERBS[verb], wer, wo, was]
    return " ".join(filter(None, english)).replace("a aunt", "an aunt"), " ".join(filter(None, german))


def _sentence(rng: random.Random) -> Pair:
    english, german = _clause(rng, subordinate=False)
    if rng.random() < 0.25:
        reason, grund = _clause(rng, subordinate=True)
        english, german = f"{english} because {reason}", f"{german}, weil {grund}"
    return f"{english[0].upper()}{english[1:]}.", f"{german[0].upper()}{german[1:]}."


def generate(seed: int = 0, train: int = 20_000, held_out: int = 500) -> dict[str, list[Pair]]:
    """The three splits. No English sentence occurs twice."""
    rng, unique = random.Random(seed), dict[str, str]()
    while len(unique) < train + 2 * held_out:
        unique.setdefault(*_sentence(rng))
    pairs = list(unique.items())
    rng.shuffle(pairs)  # the short sentences run out first, so the order of drawing is not random
    return {"train": pairs[:train], "val": pairs[train:-held_out], "test": pairs[-held_out:]}
