"""A drop-in for transformers' `generate`: one more client of the scheduler, which works on token ids.

A call goes through `arguments`, where transformers itself merges and checks the settings; `plan`, which makes requests
of them; the model's `twin`, which decodes; and `outputs`. Any of those can raise `Unsupported`.
"""

import copy
import logging
from functools import partial
from typing import Any

from torch import nn

from engine.checkpoints.in_memory import unwrapped
from engine.errors import WidebeamError
from engine.integrations.transformers import arguments, outputs
from engine.integrations.transformers.lockstep import check_not_in_processor
from engine.integrations.transformers.plan import Plan
from engine.integrations.transformers.refusals import Unsupported, refusing
from engine.integrations.transformers.twin import twin_of

log = logging.getLogger("engine.bridge")  # docs/transformers.md gives users this name


def accelerate[AnyModel](model: AnyModel) -> AnyModel:
    """Make the model's `generate` run on widebeam, and return the model.

    A call that widebeam can't reproduce goes to transformers, and each reason for that is logged once.
    """
    inner = _checked(model)
    if not isinstance(vars(inner).get("generate"), Accelerated):
        inner.generate = Accelerated(inner)
    return model


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `model.generate(*args, **kwargs)` returns. A call that widebeam can't reproduce is refused, by name."""
    inner = _checked(model)
    own = vars(inner).get("generate")
    _check_not_replaced(own.replaced if isinstance(own, Accelerated) else own)
    return _generate(model, inner, args, kwargs)


class Accelerated:
    """Takes the place of one model's `generate`. It is pickled and copied with the model, and the twin is not."""

    def __init__(self, model: Any) -> None:
        self.model, self.replaced = model, vars(model).get("generate")

    @property
    def __wrapped__(self) -> Any:
        """The original."""
        return self.replaced or partial(type(self.model).generate, self.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            _check_not_replaced(self.replaced)
            return _generate(self.model, self.model, args, kwargs)
        except Unsupported as refusal:
            if refusal.reason not in (said := twin_of(self.model).said):
                said.add(refusal.reason)
                log.warning("widebeam hands this call to transformers' own generate: %s", refusal.reason)
        return self.__wrapped__(*args, **kwargs)


def _generate(wrapper: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    check_not_in_processor()
    configured = _with_settings_of(wrapper, model)
    given, twin = arguments.screened(configured, args, kwargs), twin_of(model)
    with refusing():
        reading = twin.read(wrapper)
    if reading.drops_out:
        raise Unsupported("the model is in training mode, with dropout: call model.eval()")
    plan = Plan(arguments.prepared(configured, given), reading.shape, reading.config)
    return outputs.assemble(plan, plan.run(twin, reading))


def _check_not_replaced(own_generate: object) -> None:
    if own_generate is not None:
        raise Unsupported("the model's generate() has been replaced")


def _checked(model: object) -> Any:
    inner = unwrapped(model)
    if not isinstance(inner, nn.Module) or not hasattr(type(inner), "generate"):
        raise WidebeamError(f"expected a transformers model that can generate, not a {type(model).__name__}")
    return inner


def _with_settings_of(wrapper: Any, model: Any) -> Any:
    """PEFT's wrapper of a language model can hold a generation config of its own, which then counts."""
    settings = getattr(wrapper, "generation_config", None)
    if settings is getattr(model, "generation_config", None) or model.config.is_encoder_decoder:
        return model
    stand_in = copy.copy(model)
    stand_in.generation_config = settings
    return stand_in
