"""Hydra reads and merges conf/ twice for each command and thrice for each cell, which is most of a small run's time.

The tests run hundreds of commands in their own process, so there it does each reading and merging once. Typed keys are
still parsed, checked and applied every time. Commands in a process of their own use Hydra as it is.
"""

from copy import deepcopy

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_store import ConfigStore

_read, _merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list
_kept = {}


def _once(repo, what, make):
    key = (what, *(source.path for source in repo.get_sources()))
    if _kept.get(key) is None:
        _kept[key] = make()
    return _kept[key]


def _read_once(repo, config_path):
    return _once(repo, config_path, lambda: _read(repo, config_path))


def _merge_once(loader, defaults, repo):
    def merge():
        repo.cache = deepcopy(repo.cache)  # merging changes the files' nodes
        return _merge(loader, defaults, repo)

    return deepcopy(_once(repo, tuple((each.config_path, each.package) for each in defaults), merge))


def install():
    ConfigRepository.load_config = _read_once
    ConfigLoaderImpl._compose_config_from_defaults_list = _merge_once
    ConfigStore.__deepcopy__ = lambda store, memo: store
