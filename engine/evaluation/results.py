"""The folder that an evaluation or a sweep writes to.

Results are made in a scratch folder inside it, and take the place of the earlier ones only when they are whole. A list
in the folder says which files are ours, and no other file is ever replaced or removed.
"""

import json
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.errors import WidebeamError
from engine.io import outputs
from engine.io.paths import OURS, check_file, check_folder, expanded, real

HYPOTHESES, METRICS = "hypotheses.txt", "metrics.json"
REPORT, TABLE, CHANGES, ANALYSIS = "report.html", "sweep.csv", "changes.csv", "analysis.json"
REPORT_FILES = (REPORT, TABLE, CHANGES, ANALYSIS)
HYDRA_FILES = (".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml")

_LIST = f"{OURS}results.json"
_SCRATCH = f"{OURS}unfinished-"

# Release 0.1.0 kept no list. Each of its files that holds a telltale text vouches for those written with it.
_TELLTALES = {
    REPORT: (b"<title>widebeam: ", REPORT_FILES),
    METRICS: (b'"sacrebleu_signature"', (METRICS, HYPOTHESES)),
    ".hydra/hydra.yaml": (b"engine.cli.plan.Planner", (*HYDRA_FILES, "cell.json")),
    "multirun.yaml": (b"engine.cli.plan.Planner", ("multirun.yaml", "plan.json")),
}


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._root = path.absolute(), real(path)
        self.scratch = self._root / f"{_SCRATCH}{uuid.uuid4().hex[:8]}"
        self.keeps_scratch = False
        self.earlier = {name for name in self._listed() if self._is_inside(name) and (self._root / name).is_file()}

    def _listed(self) -> Iterator[str]:
        with suppress(FileNotFoundError, ValueError):
            yield from json.loads((self._root / _LIST).read_bytes())
            return
        folders = [self._root]
        if self._tells(self._root, "multirun.yaml"):
            folders += [path for path in self._root.iterdir() if re.fullmatch(r"(corpus_)?\d+", path.name)]
        for folder in folders:
            for telltale, (_, names) in _TELLTALES.items():
                if self._tells(folder, telltale):
                    yield from ((folder / name).relative_to(self._root).as_posix() for name in names)

    @staticmethod
    def _tells(folder: Path, name: str) -> bool:
        return (folder / name).is_file() and _TELLTALES[name][0] in (folder / name).read_bytes()

    def _is_inside(self, name: str) -> bool:
        return real((self._root / name).parent).is_relative_to(self._root)

    def check(self, names: Iterable[str], inputs: Sequence[Path] = ()) -> None:
        """Refuse unless these files can be written, and the earlier results removed, at no loss to the user."""
        names = sorted(names)
        for name in (*names, *self.earlier):
            check_file(self.path / name, inputs)
        for name in names:
            path = self.path / name
            for folder in Path(name).parents:
                check_folder(self.path / folder)
            if name not in self.earlier and (path.exists() or path.is_symlink() or not self._is_inside(name)):
                raise WidebeamError(f"{path} is in the way, and widebeam did not write it: move it, or change output=")

    def publish(self) -> None:
        """Move what is in the scratch folder into place, and remove all the earlier results."""
        names = {path.relative_to(self.scratch).as_posix() for path in self.scratch.rglob("*") if path.is_file()}
        try:
            self.check(names)
        except WidebeamError as error:
            self.keeps_scratch = True
            raise WidebeamError(f"{error}. The new results are in {self.scratch}") from None
        outputs.write_text(self._root / _LIST, json.dumps(sorted(names | self.earlier)))  # in case we are killed here
        with outputs.writing(self.path):
            for name in self.earlier:
                if name in names:
                    shutil.copymode(self._root / name, self.scratch / name)
                (self._root / name).unlink(missing_ok=True)
            for name in names:
                (self._root / name).parent.mkdir(parents=True, exist_ok=True)
                (self.scratch / name).rename(self._root / name)
        for folder in sorted({folder for name in self.earlier for folder in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):  # the folder is not empty: it holds new results, or the user's files
                (self._root / folder).rmdir()
        outputs.write_text(self._root / _LIST, json.dumps(sorted(names)))


@contextmanager
def claim(path: Path) -> Iterator[ResultsFolder]:
    """Hold the folder against other runs. Unless `publish` is called, it is left as it was."""
    path = expanded(path)
    check_folder(path)
    with outputs.claim_folder(path):
        folder = ResultsFolder(path)
        for abandoned in path.glob(f"{_SCRATCH}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        try:
            yield folder
        finally:
            if not folder.keeps_scratch:
                shutil.rmtree(folder.scratch, ignore_errors=True)
