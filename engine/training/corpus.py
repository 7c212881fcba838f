"""The text of a parallel corpus."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.checkpoints import held_out
from engine.datasets.pairs import Pairs
from engine.datasets.pairs_file import PairsFile
from engine.errors import WidebeamError, check_parallel
from engine.io.files import read_lines
from engine.io.paths import expanded
from engine.languages.codes import language_code
from engine.training import dialogue, multi30k, splits, toy
from engine.training.settings import DataSettings

Languages = tuple[str | None, str | None]


@dataclass(frozen=True)
class Corpus:
    """A corpus's splits. The pairs and the languages are in the direction that the model learns."""

    splits: dict[str, Pairs]  # "train", "val" and, if there is one, "test"
    languages: Languages
    held_out: dict[str, Any] = field(default_factory=dict)  # where val and test are. Generated text is nowhere


def load(data: DataSettings, model: Languages = (None, None)) -> Corpus:
    """`model` is the languages of the model that training starts from."""
    if data.file is not None:
        return _from_table(data, model)
    languages = data.directed(data.source, data.target)
    ours, its = (list(map(language_code, pair)) for pair in (languages, model))
    if any(first and second and first != second for first, second in zip(ours, its, strict=True)):
        raise WidebeamError(
            f"the corpus goes from {languages[0]} to {languages[1]}, but the model from {model[0]} to {model[1]}: "
            "change data.source and data.target, or the model's task or languages"
        )
    if data.name in ("files", "multi30k"):
        return _from_folder(data, languages)
    if data.name == "toy":
        text, swapped = toy.generate(), languages[0] != "en"
    else:
        text, swapped = dialogue.generate(), data.role == "reverse"
    return Corpus(
        {split: Pairs(pairs).swapped() if swapped else Pairs(pairs) for split, pairs in text.items()}, languages
    )


def _from_table(data: DataSettings, model: Languages) -> Corpus:
    def read(name: str, languages: Sequence[str | None]) -> PairsFile:
        return PairsFile(expanded(name), (data.source, data.target), languages, data.encoding, "data.encoding")

    main = read(str(data.file), data.directed(*model))
    languages = [found or fixed for found, fixed in zip(main.layout.languages, data.directed(*model), strict=True)]
    files = {split: read(name, languages) for split, name in (("val", data.val_file), ("test", data.test_file)) if name}
    text = splits.divide(main, {split: file.pairs for split, file in files.items()}, data.split_seed)
    if data.role == "reverse":
        text = {split: pairs.swapped() for split, pairs in text.items()}
    places = {}
    for split in ("val", "test"):
        file = files.get(split, main)
        places[split] = held_out.rows_reference(file, data.directed(*file.layout.columns), text[split])
    return Corpus(text, data.directed(*languages), places)


def _from_folder(data: DataSettings, languages: Languages) -> Corpus:
    folder = multi30k.download(multi30k.cache_folder()) if data.dir is None else expanded(data.dir)
    text, places = {}, {}
    for split in ("train", "val", "test"):
        stem = multi30k.TEST if (data.name, split) == ("multi30k", "test") else split
        paths = [_find(folder / f"{stem}.{language}") for language in languages]
        if split == "test" and not any(path.exists() for path in paths):
            continue
        sources, targets = sides = [read_lines(path, data.encoding, "data.encoding") for path in paths]
        check_parallel(str(paths[0]), len(sources), str(paths[1]), len(targets))
        if not sources:
            raise WidebeamError(f"{paths[0]} is empty")
        text[split] = Pairs(zip(sources, targets, strict=True))
        if split != "train":
            places[split] = [held_out.reference(p, data.encoding, lines) for p, lines in zip(paths, sides, strict=True)]
    return Corpus(text, languages, places)


def _find(plain: Path) -> Path:
    zipped = plain.with_name(f"{plain.name}.gz")
    return zipped if zipped.exists() and not plain.exists() else plain
