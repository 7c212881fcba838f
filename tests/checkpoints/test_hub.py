"""Models by name, from a mock of the hub, into an empty cache."""

import json
import threading
from collections import defaultdict

import huggingface_hub
import pytest
from huggingface_hub import constants

from engine import Translator, WidebeamError
from tests.support.helpers import tokens_of
from tests.support.mock_hub import MockHub

NAME, LINES = "someone/model", ["The man sees a lamp."]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for key, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def files_of(folder, without=(), inside="", **changes):
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file() and file.name not in without}
    for name, values in changes.items():
        files[f"{name}.json"] = json.dumps(json.loads(files[f"{name}.json"]) | values).encode()
    return {inside + name: data for name, data in files.items()}


def decoded(checkpoint, **options):
    return tokens_of(Translator.load(checkpoint, device="cpu", **options).translate(LINES, max_len=8))


@pytest.mark.parametrize("family", ["t5", "marian"])
@pytest.mark.parametrize("without", [[], ["generation_config.json"], ["tokenizer_config.json"]])
def test_the_hub_is_asked_only_the_first_time(hub, checkpoints, family, without):
    unwanted = dict.fromkeys(["pytorch_model.bin", "trainer_state.json", "onnx/config.json"], b"{}")
    hub.publish(NAME, files_of(checkpoints(family), without) | unwanted)
    first = decoded(NAME)
    assert not set(unwanted) & set(hub.fetched)
    hub.requests.clear()
    assert decoded(NAME) == first and not hub.requests


def test_a_downloaded_model_with_no_generation_config_needs_no_hub(hub, checkpoints):
    hub.publish(NAME, files_of(checkpoints("t5"), ["generation_config.json"]))
    huggingface_hub.snapshot_download(NAME)
    hub.requests.clear()
    assert decoded(NAME) and not hub.requests


def test_a_cache_that_transformers_filled_is_used_as_it_is(hub, checkpoints):
    files = files_of(checkpoints("t5"), ["generation_config.json"])
    hub.publish(NAME, files)
    for file in files:
        huggingface_hub.hf_hub_download(NAME, file)
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        huggingface_hub.hf_hub_download(NAME, "generation_config.json")
    hub.requests.clear()
    assert decoded(NAME) and not hub.requests


@pytest.mark.parametrize(
    "missing", ["target.spm", "vocab.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"]
)
def test_a_half_filled_cache_is_completed(hub, checkpoints, missing):
    files = files_of(checkpoints("marian"))
    hub.publish(NAME, files)
    for file in set(files) - {missing}:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.fetched.clear()
    assert decoded(NAME) == decoded(checkpoints("marian")) and hub.fetched == [missing]


def test_cached_weights_are_completed_from_their_own_commit(hub, checkpoints):
    hub.publish(NAME, files_of(checkpoints("t5")))
    huggingface_hub.snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors"])
    hub.publish(NAME, files_of(checkpoints("bart")))
    assert decoded(NAME) == decoded(checkpoints("t5"))


def test_a_missing_shard_is_fetched(hub, checkpoints, tmp_path):
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoints("bart"))
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    hub.publish(NAME, files_of(checkpoints("bart"), ["model.safetensors"]) | files_of(tmp_path / "shards"))
    huggingface_hub.snapshot_download(NAME, ignore_patterns="model-00002*")
    assert decoded(NAME) == decoded(checkpoints("bart"))


def test_offline_a_usable_cache_is_used_with_a_warning_and_any_other_is_refused(hub, checkpoints, monkeypatch, caplog):
    hub.publish(NAME, files_of(checkpoints("t5")))
    hub.publish("someone/other", files_of(checkpoints("t5")))
    huggingface_hub.snapshot_download(NAME, ignore_patterns="generation_config.json")
    huggingface_hub.hf_hub_download("someone/other", "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert decoded(NAME) == decoded(NAME) and caplog.text.count("generation_config.json") == 1
    for name in ("someone/other", "someone/else"):
        with pytest.raises(WidebeamError, match="the hub did not give it"):
            decoded(name)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"model_type": "llama"}}, "unsupported architecture llama"),
        ({"config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"generation_config": {"do_sample": True}}, "do_sample"),
        ({"tokenizer_config": {"separate_vocabs": True}}, "separate_vocabs"),
        ({"without": ["tokenizer.json"]}, "has no tokeniser"),
        ({"without": ["model.safetensors"]}, "no safetensors or PyTorch weights"),
        ({"inside": "en-de/"}, "subfolder= from en-de"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_are_fetched(hub, checkpoints, changes, cause):
    hub.publish(NAME, files_of(checkpoints("t5"), **changes))
    with pytest.raises(WidebeamError, match=cause):
        decoded(NAME)
    assert not [file for file in hub.fetched if file.endswith(".safetensors")]


def test_a_model_out_of_reach_gets_advice(hub, checkpoints):
    hub.publish(NAME, files_of(checkpoints("t5")))
    hub.gated.add(NAME)
    for name, options, advice in [
        (NAME, {}, f"is gated: accept its terms at .*{NAME}, then log in with `hf auth login`"),
        ("someone/secret", {}, "check the name. If the model is private, log in"),
        (NAME, {"revision": "v9"}, "revision=v9 is not a branch"),
        (f"{NAME}@v1", {}, f"write checkpoint={NAME} revision=v1"),
        (f"{NAME}/best", {}, f"write checkpoint={NAME} subfolder=best"),
        (NAME, {"subfolder": "../other"}, "must not"),
        (checkpoints("t5"), {"revision": "v1"}, "is a folder here"),
    ]:
        with pytest.raises(WidebeamError, match=advice):
            decoded(name, **options)


def test_revision_and_subfolder_choose_the_model(hub, checkpoints, cli, tmp_path):
    t5, bart, marian = map(checkpoints, ["t5", "bart", "marian"])
    hub.publish(NAME, files_of(t5) | files_of(bart, inside="runs/[b]/"))
    hub.publish(NAME, files_of(marian), branch="refs/pr/3")
    hub.publish(NAME, files_of(bart), branch="1e5")
    choices = [
        ({"subfolder": "runs/[b]"}, bart),
        ({}, t5),
        ({"revision": "refs/pr/3"}, marian),
        ({"revision": hub.commits[NAME, "refs/pr/3"][0]}, marian),
        ({"revision": "1e5"}, bart),
    ]
    (tmp_path / "in.txt").write_text(LINES[0])
    for options, folder in choices:
        assert decoded(NAME, **options) == decoded(folder)
    hub.requests.clear()
    for options, folder in choices:
        keys = ["input=in.txt", "device=cpu", "beam.max_len=8"]
        ours = cli("translate", f"checkpoint={NAME}", *keys, *(f"{key}={value}" for key, value in options.items()))
        assert (ours.code, ours.out) == (0, cli("translate", f"checkpoint={folder}", *keys).out)
    assert not hub.requests
    assert decoded(bart.parent, subfolder="bart") == decoded(bart)


def test_the_identity_of_a_model_follows_its_revision(hub, checkpoints):
    from engine.cli.decoding import identity

    for branch, family in {"main": "t5", "same": "t5", "other": "flan"}.items():
        hub.publish(NAME, files_of(checkpoints(family)), branch)
    main, same, other = (
        identity(defaultdict(lambda: None, checkpoint=[NAME], revision=revision))
        for revision in (None, "same", "other")
    )
    assert main == same != other


def test_an_adapter_is_fetched_with_its_base_model(hub, checkpoints, tmp_path):
    from tests.checkpoints.test_adapters import adapted

    adapted(checkpoints("t5"), tmp_path / "adapter")
    hub.publish(NAME, files_of(checkpoints("t5")))
    for name, kind in (("someone/lora", "LORA"), ("someone/ia3", "IA3")):
        config = {"base_model_name_or_path": NAME, "peft_type": kind}
        hub.publish(name, files_of(tmp_path / "adapter", adapter_config=config))
    with pytest.raises(WidebeamError, match="peft_type=IA3"):
        decoded("someone/ia3")
    assert hub.fetched == ["adapter_config.json"]
    assert decoded("someone/lora") == decoded(tmp_path / "adapter")
    hub.requests.clear()
    assert decoded("someone/lora") and not hub.requests
