"""What each config key means, read from conf/: the comment on the key's own line, or else its entry in help.yaml."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

_KEY_LINE = re.compile(r"( *)(\w+):(?: .*?  # (.*)|.*)")
_SECTIONS_BY_PREFIX = {
    "beam": "Search", "data": "Data", "model": "Network", "logger": "Logging", "train": "Training", "seed": "Training",
}  # fmt: skip


class Description(NamedTuple):
    section: str
    meaning: str
    null_meaning: str  # the behaviour while the key is null


def read_descriptions(conf_directory: Path, command: str, choices: Mapping[str, str | None]) -> dict[str, Description]:
    """`choices` maps each of the command's config groups to its chosen file. The result is in display order."""
    sections: Any = OmegaConf.to_container(OmegaConf.load(conf_directory / "help.yaml"))
    descriptions = {
        key: _parse_description(section, text if isinstance(text, str) else text.get(command, text["default"]))
        for section, entries in sections.items()
        for key, text in entries.items()
    }
    group_files = [(f"{g}/{name}", f"{g}.") for g, chosen in choices.items() for name in ("default", chosen)]
    comments: dict[str, str] = {}
    for name, prefix in [*group_files, (command, "")]:
        comments |= _read_comments(conf_directory / f"{name}.yaml", prefix)
    for key, text in comments.items():
        if section := _SECTIONS_BY_PREFIX.get(key.partition(".")[0]):
            descriptions.pop(key, None)  # so that it takes its position in this file
            descriptions[key] = _parse_description(section, text)
    return descriptions


def _parse_description(section: str, text: str) -> Description:
    meaning, _, null_meaning = text.partition("; unset, ")
    return Description(section, meaning, null_meaning or "none")


def _read_comments(path: Path, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the trailing comment of each key in a YAML file that is indented by two spaces."""
    parents: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines() if path.is_file() else ():
        if match := _KEY_LINE.fullmatch(line):
            indentation, key, comment = match.groups()
            parents[len(indentation) // 2 :] = [key]
            if comment:
                yield prefix + ".".join(parents), comment
