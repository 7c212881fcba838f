"""No result depends on what a new buffer happens to hold."""

import pytest
import torch

from engine.kernels.cpu import calls
from engine.kernels.memory import large_empty
from tests.support.helpers import hub_translator, random_translator, tokens_of
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401


def test_fixture_fills_every_kind_of_buffer_with_nan():
    assert torch.empty(3).isnan().all()
    assert large_empty((1 << 21,), torch.float32, torch.device("cpu")).isnan().all()
    assert calls.Recording(lambda: calls.empty(2, 3), 1).result.isnan().all()


@pytest.mark.parametrize("name", ["transformer", "prompted"])
@pytest.mark.parametrize("B", [4, 50])
@pytest.mark.parametrize("rule", ["classic", "transformers"])
def test_lone_request_with_prefix_matches_batched_request(name, B, rule):
    options = {"B": B, "rule": rule, "max_len": 8, "n_best": 3}
    translator = random_translator(name, workers=1)
    lone = translator.translate(["5 6 7"], target_prefix=["5 1"], **options)
    batched = translator.translate(["5 6 7"] * 2, target_prefix=["5 1"] * 2, **options)
    assert tokens_of(lone) == tokens_of(batched[:1])


@pytest.mark.pretrained
def test_wide_beam_completes_a_partial_word():
    translator = hub_translator("google-t5/t5-small", task="translation_en_to_de")
    (result,) = translator.translate(["The government was late."], B=50, target_prefix=["Die Regierun"])
    assert result.text == "Die Regierung war zu spät."
