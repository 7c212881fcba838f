"""Downloading Multi30k (Elliott, Frank, Sima'an and Specia 2016), for non-commercial research and education."""

import hashlib
import http.client
import logging
import os
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from engine.errors import WidebeamError
from engine.io.outputs import replacing

URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
SHA256 = {
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
}
TEST = "test_2016_flickr"

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "widebeam" / "multi30k"


def download(folder: Path, url: str = URL, checksums: Mapping[str, str] = SHA256) -> Path:
    """Fetch each file that the folder lacks or holds damaged."""
    for name, expected in checksums.items():
        path = folder / name
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == expected:
            continue
        log.info("Downloading %s/%s", url, name)
        try:
            with urllib.request.urlopen(f"{url}/{name}", timeout=60) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise WidebeamError(f"cannot download {url}/{name} ({error}): data.dir=FOLDER reads a local copy") from None
        if (found := hashlib.sha256(content).hexdigest()) != expected:
            raise WidebeamError(f"{url}/{name} has the checksum {found}, not {expected}")
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    return folder
