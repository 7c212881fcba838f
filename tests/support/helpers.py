import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from engine import Translator, WidebeamError
from engine.checkpoints.folder import Card
from engine.runtime.devices import prepare
from tests.support.oracles import Digits, HashModel

ROOT = Path(__file__).parents[2]

sources = st.lists(st.integers(1, 9), min_size=1, max_size=5).map(tuple)
batches = st.lists(sources, min_size=1, max_size=4)
alphas = st.sampled_from([0, 0.6, 1, 2])


def hash_models(largest=6):
    return st.builds(HashModel, st.integers(2, largest), st.integers(0, 999), st.sampled_from([-3.0, 0.0, 1.0]))


def spelt(batch):
    return [" ".join(map(str, source)) for source in batch]


def tokens_of(results):
    return [[hypothesis.tokens for hypothesis in result.hypotheses] for result in results]


def assert_answers(result, expected):
    assert [hypothesis.tokens for hypothesis in result.hypotheses] == [tokens for tokens, _ in expected]
    assert [hypothesis.score for hypothesis in result.hypotheses] == pytest.approx([s for _, s in expected], abs=1e-4)


SHAPES = {
    "gru": ("gru", {"width": 16}),
    "transformer": ("transformer", {"width": 32, "heads": 2, "hidden": 64, "encoder_layers": 1, "decoder_layers": 2}),
}
SHAPES["relative"] = (
    "transformer",
    SHAPES["transformer"][1] | {"positions": "relative", "rms_norm": True, "bias": False},
)
PROMPTED = (
    "transformer",
    SHAPES["relative"][1] | {"encoder_layers": 0, "positions": "rotary", "heads": 4, "key_heads": 2, "head_norm": True},
)


def random_network(name, seed=0):
    """An untrained network whose outputs vary in length, and the facts about it."""
    architecture, shape = PROMPTED if name == "prompted" else SHAPES[name]
    card = Card(architecture, {**shape, "vocab_size": 24}, None, None, 1.0, 6)
    torch.manual_seed(seed)
    network = card.build()
    for weight in network.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=1.6 * weight.shape[1] ** -0.5)
    return network.eval(), replace(card.info(network), decoder_only=name == "prompted")


def random_translator(name, seed=0, device="cpu", precision="float32", **options):
    network, info = random_network(name, seed)
    prepare(network, torch.device(device), precision)
    return Translator(network, Digits(), info, device=device, precision=precision, **options)


def random_lines(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 15, (count,), generator=generator).tolist()
    return spelt(torch.randint(4, 24, (length,), generator=generator).tolist() for length in lengths)


def corpus_file(name):
    if "WIDEBEAM_DATA" not in os.environ:
        pytest.skip("WIDEBEAM_DATA is not set: see docs/development.md")
    return Path(os.environ["WIDEBEAM_DATA"]).resolve() / name


def hub_translator(name, **options):
    try:
        return Translator.load(name, **{"device": "cpu", **options})
    except WidebeamError as error:
        if "the hub did not give it" not in str(error) or os.environ.get("CI"):
            raise
        pytest.skip(f"{name} is not cached and can't be downloaded")


def command(name, *arguments):
    return [sys.executable, str(ROOT / f"{name}.py"), *map(str, arguments)]


def run(name, *arguments, cwd, text="", check=True, **variables):
    """A command in a process of its own, with these environment variables added."""
    options = {"cwd": cwd, "env": os.environ | variables, "input": text.encode(), "timeout": 600}
    done = subprocess.run(command(name, *arguments), capture_output=True, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert not check or done.returncode == 0, done.stderr
    return done
