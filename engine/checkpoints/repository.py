"""Getting a model from the Hugging Face hub. huggingface_hub does the fetching and keeps the cache."""

import glob
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import huggingface_hub as client  # it imports each of its parts at first use

from engine.checkpoints import layout
from engine.checkpoints.layout import CONFIG, TOKENIZER
from engine.errors import WidebeamError

log = logging.getLogger(__name__)

# Files that a model may lack, but that change its output if it has them. The older ones matter without a TOKENIZER.
_OPTIONAL = (layout.GENERATION_CONFIG, layout.TOKENIZER_CONFIG, TOKENIZER)
_OLDER = (layout.ADDED_TOKENS, layout.SPECIAL_TOKENS_MAP)

_SMALL_FILES = {
    CONFIG,
    layout.ADAPTER_CONFIG,
    layout.CHAT_TEMPLATE,
    *_OPTIONAL,
    *_OLDER,
    *(file for files in layout.TOKENIZER_FORMS.values() for file in files),
    *(f"{name}.index.json" for name in layout.WEIGHT_FORMATS),
}

_not_completed: set[Path] = set()  # so that a process waits for a hub that is out of reach only once


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    subfolder: str | None = None

    def folder(self) -> Path:
        """A whole cached copy is used without asking the hub, so it works offline and never changes between runs."""
        configs = map(self._cached, (CONFIG, layout.ADAPTER_CONFIG))
        cached = next((Path(config).parent for config in configs if isinstance(config, str)), None)
        is_adapter = cached is not None and layout.is_adapter(cached)  # an adapter can use its base's tokeniser
        has_weights = is_adapter or (cached is not None and bool(layout.weight_files(cached)))
        usable = cached if cached and has_weights and (is_adapter or layout.tokenizer_form(cached)) else None
        if usable and (usable in _not_completed or not self._missing(usable)):
            return usable
        try:
            return (self._at(cached) if cached and has_weights else self)._download()
        except WidebeamError:
            raise
        except Exception as error:  # the hub's client raises its own errors, its transport's and the system's
            if not usable:
                raise WidebeamError(self._explain(error)) from None
        _not_completed.add(usable)
        missing = ", ".join(self._missing(usable))
        log.warning(f"The hub did not answer, so {self.name} is used as it is cached, without any {missing}")
        return usable

    def _missing(self, folder: Path) -> list[str]:
        """The optional files that are not cached, unless the cache knows that the repository has none."""
        wanted = _OPTIONAL if (folder / TOKENIZER).is_file() else _OPTIONAL + _OLDER
        unknown = [file for file in wanted if self._cached(file) is None]
        listed = self._listed() if unknown else set()
        return [file for file in unknown if not listed or self._path(file) in listed]

    def _download(self) -> Path:
        """The small files come first, so that a model that can't be used is refused before its weights are fetched."""
        from engine.checkpoints import pretrained

        folder = self._fetch(_SMALL_FILES)
        pinned = self._at(folder)
        listed = pinned._listed()
        if not listed:  # offline, the client returns what it has cached
            raise ConnectionError("it can't be reached, and only part of the model is cached")

        def published(file: Path) -> bool:
            return self._path(file.name) in listed

        if layout.is_adapter(folder, published):
            pretrained.adapters.read_config(folder)
            return pinned._fetch(file.name for file in layout.weight_files(folder, published, layout.ADAPTER_FORMATS))
        if not (folder / CONFIG).is_file():
            raise WidebeamError(self._why_no_config(listed))
        if not layout.is_ours(folder):
            pretrained.check(folder)
        if not layout.tokenizer_form(folder):
            raise WidebeamError(
                f"{self.name} on the hub has no tokeniser: get it with `hf download {self.name} --local-dir FOLDER`, "
                "and save the tokeniser that it was trained with in that folder"
            )
        weights = layout.weight_files(folder, published)
        if not weights:
            raise WidebeamError(f"{self.name} on the hub has no safetensors or PyTorch weights")
        return pinned._fetch(file.name for file in weights)

    def _fetch(self, files: Iterable[str]) -> Path:
        patterns = [glob.escape(self._path(file)) for file in files]
        snapshot = client.snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
        return Path(snapshot, self.subfolder or "")

    def _cached(self, file: str) -> object:
        """The file's path, or None if the cache knows nothing of it, or a marker if it is known not to exist."""
        return client.try_to_load_from_cache(self.name, self._path(file), revision=self.revision)

    def _listed(self) -> set[str]:
        """The repository's files, if a download has left a list of them in the cache."""
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            return {file.path for file in client.get_cached_repo_tree(self.name, revision=self.revision)}
        except CachedRepoTreeNotFoundError:
            return set()

    def _at(self, folder: Path) -> "Repository":
        """This model at the commit that a cached folder belongs to. The cache names each snapshot after its commit."""
        return replace(self, revision=folder.parts[-1 - len(PurePosixPath(self.subfolder or "").parts)])

    def _path(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder or "", file))

    def _why_no_config(self, listed: set[str]) -> str:
        problem = f"{self.name} on the hub has no {self._path(CONFIG)}"
        if self._path(layout.ADAPTER_CONFIG) in listed:
            return f"{problem}, and its PEFT adapter has no {layout.ADAPTER_FORMATS[0]}"
        configs = (path for path in map(PurePosixPath, listed) if path.name in (CONFIG, layout.ADAPTER_CONFIG))
        others = sorted({str(path.parent) for path in configs})
        if others == ["."]:
            return f"{problem}: leave out subfolder="
        return f"{problem}: choose subfolder= from {', '.join(others[:12])}" if others else problem

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated: accept its terms at {client.constants.ENDPOINT}/{self.name}, then {log_in}"
        if isinstance(error, errors.RevisionNotFoundError) and self.revision:
            return f"revision={self.revision} is not a branch, tag or commit of {self.name}"
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            reason = f"check the name. If the model is private, {log_in}"
        return f"checkpoint {self.name} is not a folder here, and the hub did not give it: {reason}"
