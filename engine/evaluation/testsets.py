"""Sources with their references: from files, from a table, from a training run, or from sacrebleu's catalogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.checkpoints import held_out
from engine.datasets.pairs_file import PairsFile
from engine.errors import WidebeamError, check_choice, check_not_string, check_parallel
from engine.io.files import read_lines


@dataclass(frozen=True)
class Corpus:
    sources: Sequence[str]
    references: Sequence[Sequence[str | None]]  # one list per reference set
    name: str = "the given sentences"
    split: str | None = None  # "val" or "test", where that is known
    target_lang: str | None = None

    def __post_init__(self) -> None:
        check_not_string("sources", self.sources)
        if not len(self.sources) or not len(self.references):
            raise WidebeamError(f"nothing to evaluate in {self.name}: it needs sources and references")
        for number, lines in enumerate(self.references, 1):
            check_not_string(f"reference set {number}", lines)
            check_parallel("the sources", len(self.sources), f"reference set {number}", len(lines))


def from_files(source: Path, references: Sequence[Path], encoding: str, split: str | None) -> Corpus:
    sources, sets = read_lines(source, encoding), [read_lines(path, encoding) for path in references]
    for path, lines in zip(references, sets, strict=True):
        check_parallel(str(source), len(sources), str(path), len(lines))
    return Corpus(sources, sets, str(source), split)


def from_table(
    path: Path, names: Sequence[str | None], languages: Sequence[str | None], encoding: str, split: str | None
) -> Corpus:
    """`languages` are the model's. A table with a column of splits gives the rows of one: `split`, or else "test"."""
    file = PairsFile(path, names, languages, encoding)
    pairs, name = file.pairs, str(path)
    if file.splits:
        split = split or "test"
        pairs, name = pairs[[each == split for each in file.splits]], f"the {split} rows of {path}"
    return Corpus(list(pairs.side(0)), [list(pairs.side(1))], name, split, file.layout.languages[1] or None)


def from_run(folder: Path, split: str) -> Corpus:
    check_choice("data.split", split, ["val", "test"])
    sources, targets = held_out.read(folder, split)
    return Corpus(sources, [targets], f"the {split} split of {folder}", split)


def from_sacrebleu(name: str, pair: str | None) -> Corpus:
    from sacrebleu.dataset import DATASETS

    if name not in DATASETS:
        raise WidebeamError(f"test_set={name} is not one of sacrebleu's: `sacrebleu --list` names them")
    dataset = DATASETS[name]
    check_choice(f"langpair, for {name},", pair, dataset.langpairs)
    try:
        source, references = dataset.get_source_file(pair), dataset.get_reference_files(pair)
    except (OSError, SystemExit) as error:  # sacrebleu exits on a bad checksum
        raise WidebeamError(f"sacrebleu could not fetch {name}: {error}") from None
    lines = from_files(Path(source), [Path(path) for path in references], "utf-8", None)
    split = "val" if "dev" in name or "valid" in name else "test"
    return Corpus(lines.sources, lines.references, f"{name} {pair}", split, str(pair).partition("-")[2])
