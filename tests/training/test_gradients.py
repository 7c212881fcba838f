"""A training step: against transformers, against plain autograd, and as a GPU runs it."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from benchmarks.simulation import simulated_gpu
from engine.checkpoints.pretrained.families import FAMILIES
from engine.checkpoints.tuned import their_weights
from engine.cli.train import recipe_for
from engine.datasets.pairs import Pairs
from engine.training import sparse, start
from engine.training.corpus import Corpus
from engine.training.data import Batches
from engine.training.gradients import Gradients
from engine.training.tokens import Tokens

hf = pytest.importorskip("transformers")
from tests.support import tiny  # noqa: E402

PAIRS = Pairs(tiny.PAIRS["train"][:60])
SMALL = ["data.vocab_size=120", "train.batch_tokens=200", "train.epochs=2", "model.width=16"]
TRANSFORMER = ["model=transformer", "model.hidden=32", "model.encoder_layers=1", "model.decoder_layers=2"]


def prepared(*keys, pairs=PAIRS, processes=1):
    recipe = recipe_for(*keys)
    text = Corpus({"train": pairs}, (None, None))
    model = start.from_checkpoint(recipe) if recipe.checkpoint else start.new(recipe, text, None)
    return model, Batches(Tokens(pairs, model.tokenizer, model.info, recipe.data), recipe, processes)


def tuning(checkpoints, family, *keys):
    languages = (f"{key}={value}" for key, value in tiny.LANGUAGES.get(family, {}).items())
    return prepared(f"checkpoint={checkpoints(family)}", "model.dropout=0", *languages, *keys)


def gradients_of(network):
    return {name: weight.grad.clone() for name, weight in network.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.LATER_FAMILIES])
def test_the_loss_and_the_gradients_equal_transformers(checkpoints, family):
    model, batches = tuning(checkpoints, family, "train.batch_tokens=400")
    ours = Gradients(model.network, fixed_token=model.fixed_token)(batches.step(0))

    theirs = hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoints(family)).eval()
    for module in theirs.modules():  # they are declared frozen, but loading forgets that
        if "Sinusoidal" in type(module).__name__:
            module.requires_grad_(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoints(family))
    if languages := tiny.LANGUAGES.get(family):
        tokenizer.src_lang, tokenizer.tgt_lang = languages.values()
    sources, targets = map(list, zip(*PAIRS[batches.pairs(0)], strict=True))
    given = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    labels = given.pop("labels")
    # mBART-25's labels end in the language's tag, which follows EOS and so is never decoded.
    is_tag = (labels == model.info.start) & (model.info.start not in (model.info.eos, model.info.pad))
    inputs = theirs.prepare_decoder_input_ids_from_labels(labels) if is_tag.any() else None
    labels = labels.masked_fill((labels == tokenizer.pad_token_id) | is_tag, -100)
    loss = theirs(**given, labels=labels, decoder_input_ids=inputs).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)

    assert ours.item() == pytest.approx(loss.item(), rel=1e-5)
    table, found = FAMILIES[theirs.config.model_type], gradients_of(model.network)
    found = their_weights(table, model.network, found) | {"shared.weight": found["embedding"]}
    found["lm_head.weight"] = model.network.output.weight.grad
    for name, weight in theirs.named_parameters():
        if weight.grad is not None:
            name = name.removeprefix(table.prefix)
            torch.testing.assert_close(found[name], table.adapt(name, weight.grad), atol=2e-6, rtol=2e-3, msg=name)


def plain_step(network, batches, numbers, smoothing):
    """Autograd alone, on the padded pairs of these batches."""
    sides, indices = (batches.tokens.source, batches.tokens.target), [i for n in numbers for i in batches.pairs(n)]
    sources, targets = ([torch.from_numpy(side.take([index])) for index in indices] for side in sides)
    inputs = [F.pad(target[:-1], (1, 0), value=batches.tokens.info.start) for target in targets]
    padded = [(pad_sequence(rows, True), torch.tensor([len(row) for row in rows])) for rows in (sources, inputs)]
    loss = F.cross_entropy(network(*padded[0], *padded[1]), torch.cat(targets), label_smoothing=smoothing)
    network.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    return loss.detach(), gradients_of(network)


@pytest.mark.parametrize("keys", [[], TRANSFORMER])
def test_accumulated_batches_of_two_processes_are_one_large_batch(keys):
    model, batches = prepared(*keys, *SMALL, "train.accumulate=2", processes=2)
    expected = plain_step(copy.deepcopy(model.network), batches, range(4, 8), 0.1)
    other = Gradients(copy.deepcopy(model.network), 0.1)
    for batch in batches.step(1, rank=1):
        other.add(batch)
    loss = Gradients(model.network, 0.1)(batches.step(1, rank=0), lambda ours: ours.add_(other.buffer))
    torch.testing.assert_close((loss, gradients_of(model.network)), expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("family", [None, "t5", "marian"])
def test_captured_steps_of_fixed_shapes_equal_plain_ones(checkpoints, family):
    keys = ["train.batch_tokens=500", "train.epochs=2"]
    model, batches = tuning(checkpoints, family, *keys) if family else prepared(*TRANSFORMER, *SMALL, *keys)
    twin, batches.fixed = copy.deepcopy(model.network), True
    with simulated_gpu() as counts:  # whose tape refuses an operation that waits for a value
        gradients = Gradients(model.network, 0.1)
        for step in range(batches.steps):
            found = gradients(batches.step(step)), gradients_of(model.network)
            torch.testing.assert_close(found, plain_step(twin, batches, [step], 0.1), atol=1e-5, rtol=2e-3)
            for network in (model.network, twin):  # a replay must see the new weights
                network.embedding.data *= 0.98
    assert counts.captures == len(batches.shapes) <= batches.steps / 2


def test_every_batch_of_every_epoch_fits_its_fixed_shape():
    texts = ["lamp " * (1 + number * 7 % 90) for number in range(300)]
    pairs = Pairs((text, text[: 5 + number % 4 * 40]) for number, text in enumerate(texts))
    _, batches = prepared(*TRANSFORMER, *SMALL, "train.batch_tokens=333", "train.epochs=3", pairs=pairs)
    batches.fixed = True
    for step in range(batches.steps):
        (batch,) = batches.step(step)
        _, places, _, _, input_places, _, labels, total = torch.from_numpy(batch.numbers).split(batch.shape.parts)
        assert (labels >= 0).sum() == total == batches.tokens.target.lengths[batches.pairs(step)].sum()
        assert len(places.unique()) == len(places) and len(input_places.unique()) == len(input_places)
    assert len(batches.shapes) <= 7 < batches.steps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_and_its_scaler_change_only_the_rounding(dtype):
    model, batches = prepared(*TRANSFORMER, *SMALL)
    loss, expected = plain_step(copy.deepcopy(model.network), batches, [0], 0.1)
    scale, batches.fixed = 256.0 if dtype == torch.float16 else 1.0, True
    with simulated_gpu():
        gradients = Gradients(model.network, 0.1, dtype, torch.amp.GradScaler("cpu", scale, enabled=scale > 1))
        gradients(batches.step(0))
        assert gradients(batches.step(0)).item() == pytest.approx(loss.item(), rel=0.01)
    found, expected = (
        torch.cat([g.flatten() for g in each.values()]) for each in (gradients_of(model.network), expected)
    )
    assert (found / scale - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("shift", [-1.5, -1e4])
def test_skipping_the_zeros_after_a_relu_changes_nothing(monkeypatch, shift):
    model, batches = prepared(*TRANSFORMER, *SMALL, "model.hidden=1024")
    for name, weight in model.network.named_parameters():
        if weight.shape == (1024,) and name.endswith("project.bias"):
            weight.data += shift / 2
    expected, sums, calls = plain_step(copy.deepcopy(model.network), batches, [0], 0.0), sparse._sums, []
    monkeypatch.setattr(sparse, "_sums", lambda *arguments: calls.append(1) or sums(*arguments))
    found = Gradients(model.network)(batches.step(0)), gradients_of(model.network)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)
    assert len(calls) == 3 * 4


def test_long_sources_are_skipped_or_cut(checkpoints, caplog):
    model, _ = tuning(checkpoints, "bart")
    pairs, data = Pairs([("lamp " * 300, "a"), ("a", "lamp " * 300), ("a", "b")]), recipe_for().data
    assert Tokens(pairs, model.tokenizer, model.info, data).usable.tolist() == [2]
    assert "Skipping 2 of 3" in caplog.text and "data.truncate=true" in caplog.text
    tokens = Tokens(pairs, model.tokenizer, model.info, replace(data, truncate=True))
    source = tokens.source.take([0])
    assert tokens.usable.tolist() == [0, 2] and len(source) == 128 and source[-1] == model.info.eos


@pytest.mark.gpu
@pytest.mark.parametrize("family", [None, "t5"])
def test_real_graphs_equal_plain_steps_and_never_wait(checkpoints, family):
    keys = ["train.batch_tokens=500", "train.epochs=2"]
    model, batches = tuning(checkpoints, family, *keys) if family else prepared(*TRANSFORMER, *SMALL, *keys)
    twin, batches.fixed = copy.deepcopy(model.network), True
    gradients = Gradients(model.network.cuda(), 0.1)
    for step in range(batches.steps):
        found = gradients(batches.step(step)), gradients_of(model.network)
        torch.testing.assert_close(
            found, plain_step(twin, batches, [step], 0.1), atol=1e-4, rtol=1e-2, check_device=False
        )
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients(batches.step(0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
