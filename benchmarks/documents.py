"""What protecting spans costs in time and BLEU, and how well sentences are split. docs/documents.md has the method."""

import random
import re
import statistics
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from benchmarks.common import T5, TASK, corpus, data_folder, save
from engine import Translation, Translator, corpus_bleu
from engine.documents import sentences
from engine.io.files import read_lines

# The lines of newstest2016 that hold several sentences, counted from 1. They are model-labelled, from the words around
# every place where . ? ! or … comes before a space and a word that is not in lower case.
SEVERAL = {
    "en": {
        1035, 1181, 1216, 1293, 1468, 1472, 1496, 1501, 1667, 1883, 1888, 2179, 2280, 2301, 2320, 2361, 2562, 2571,
        2712, 2725, 2795, 2947, 2956, 2985,
    },
    "de": {
        13, 75, 307, 342, 415, 435, 437, 447, 455, 517, 544, 855, 866, 874, 876, 983, 1035, 1072, 1142, 1379, 1436,
        1454, 1496, 2005, 2148, 2158, 2162, 2166, 2167, 2179, 2184, 2361, 2499, 2500, 2510, 2571, 2593, 2725, 2795,
    },
}  # fmt: skip
UNLABELLED = ["newstest/newstest2014.en", "newstest/newstest2014.de", "wmt22/en-de.src.en", "wmt22/en-de.ref.A.de"]
UNLABELLED += ["wmt22/en-zh.ref.A.zh", "wmt22/en-ja.ref.A.ja"]

SEEDS = (101, 102, 103, 104)  # Tune on others, so that these stay a fair test.

CLOSED = re.compile(r"""[.?!…。？！]["'“”’»«)」』）]*$""")
LINKS = ["https://example.org/en/products/{}?page=2", "www.example.com/news/{}", "anna.{}@example.org"]
PLACEHOLDERS = ["{{name{}}}", "{{{{user{}}}}}", "%(count{})d", "%{}$s", "${{item{}}}"]
TAGS = [("<b>", "</b>"), ("<em>", "</em>"), ('<a href="/en/help">', "</a>")]
EMOJI = ["😀", "👍🏽", "🇩🇪", "👨‍👩‍👧", "❤️"]


def with_spans(line: str, rng: random.Random) -> tuple[str, list[str]]:
    """The line with one to three spans at random places, and their texts. A pair of tags counts as one span."""
    words, added = line.split(), []
    for number in range(1, rng.randint(1, 3) + 1):
        kind, place = rng.choice([LINKS, PLACEHOLDERS, None, EMOJI]), rng.randrange(len(words))
        if kind is None:
            opening, closing = TAGS[number - 1]
            last = place + rng.randrange(3)
            if any("<" in word for word in words[place : last + 1]):
                last = place
            words[place] = opening + words[place]
            words[min(last, len(words) - 1)] += closing
            added += [opening, closing]
        else:
            added.append(rng.choice(kind).format(number))
            words.insert(place, added[-1])
    return " ".join(words), added


def without_spans(text: str, spans: list[str]) -> str:
    for span in spans:
        text = text.replace(span, "")
    return " ".join(text.split())


def protection(seeds: Sequence[int] = SEEDS) -> dict[str, Any]:
    translator, (lines, references) = Translator.load(T5, task=TASK, device="cpu"), corpus("news2016", 200)
    translator.translate([*lines[:8], "It loads <b>example.org</b>. Then it runs."])

    def translated(sources: Sequence[str]) -> tuple[list[Translation], float]:
        started = time.process_time()
        return translator.translate(sources), time.process_time() - started

    plain, plain_seconds = translated(lines)
    plain_bleu, runs = corpus_bleu([result.text for result in plain], [references]).score, {}
    for seed in seeds:
        rng = random.Random(seed)
        marked, spans = zip(*(with_spans(line, rng) for line in lines), strict=True)
        results, seconds = translated(marked)
        outputs = [result.text for result in results]
        runs[seed] = {
            "lines_with_every_span_once": sum(
                all(output.count(span) == source.count(span) for span in some)
                for source, output, some in zip(marked, outputs, spans, strict=True)
            ),
            "lines_flagged_span_guessed": sum("span_guessed" in result.flags for result in results),
            "processor_time_ratio": seconds / plain_seconds,
            "bleu_lost": plain_bleu - corpus_bleu(list(map(without_spans, outputs, spans)), [references]).score,
        }
    figures = {name: [run[name] for run in runs.values()] for name in runs[seeds[0]]}
    return {
        "plain_bleu": plain_bleu,
        "seeds": runs,
        "mean": {name: statistics.fmean(values) for name, values in figures.items()},
        "worst": {name: (min if name.endswith("once") else max)(values) for name, values in figures.items()},
    }


def joins_found(lines: list[str], language: str, quotes: tuple[str, str] = ("", "")) -> float:
    """Join the lines in fives. Of the joins that follow a closing punctuation mark, the percentage that are cut."""
    space, found = "" if language in ("zh", "ja") else " ", []
    for start in range(0, len(lines) - 4, 5):
        five = lines[start : start + 5]
        cuts = {end for end, _ in sentences.boundaries(quotes[0] + space.join(five) + quotes[1], language)}
        ends = accumulate(len(line) + len(space) for line in five)
        found += [
            len(quotes[0]) + end - len(space) in cuts
            for line, end in zip(five[:4], ends, strict=False)
            if CLOSED.search(line)
        ]
    return 100 * sum(found) / len(found)


def splitting(name: str, several: set[int]) -> dict[str, float]:
    language, lines = name[-2:], [line.strip() for line in read_lines(data_folder() / name)]
    single = [line for number, line in enumerate(lines, 1) if number not in several]
    return {
        "lines": len(single),
        "lines_cut": sum(any(sentences.boundaries(line, language)) for line in single),
        "percent_of_joins_found": joins_found(lines, language),
        "percent_of_quoted_joins_found": joins_found(lines, language, ('"', '"')),
    }


if __name__ == "__main__":
    files = {f"newstest/newstest2016.{language}": several for language, several in SEVERAL.items()}
    files |= {name: set() for name in UNLABELLED}
    save("documents", {"splitting": {name: splitting(name, files[name]) for name in files}, "protection": protection()})
