"""One small call before the first client's. It loads the kernels, and finds any fault in the command's keys."""

from typing import Any

import numpy as np

from engine.server.directions import Directions
from engine.server.fields import within_limits
from engine.server.settings import ServerSettings
from engine.server.texts import TextModel
from engine.translator import Translator


def run(model: Any, defaults: dict[str, Any], limits: ServerSettings) -> None:
    short: dict[str, Any] = {} if defaults.keys() & {"allowed", "min_len"} else {"max_len": 4}
    if not isinstance(model, Translator):
        beam = {key: value for key, value in defaults.items() if not key.startswith("hotword")}
        within_limits(model.settings(**beam), limits)
        model.transcribe(np.full(16_000, 0.01, np.float32), **defaults | short, vad=False, retry=False)
        return
    directions, keys = Directions(model), dict[str, Any]()
    if pairs := [(each["code"], each["targets"][0]) for each in directions.listing() if each["targets"]]:
        keys = directions.choose(*pairs[0])
    TextModel(model, defaults, limits).width(keys)
    model.translate(["Hello. See https://example.org, Mr. Lee."], **defaults | short | keys)
