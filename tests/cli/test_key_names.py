"""A key that does not exist gets one message, which names what was probably meant."""

import re

import pytest

from engine import Translator, WidebeamError
from tests.support.oracles import HashModel


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("translate B=3", "beam.B=3"),
        ("translate beam.num_beams=3", "beam.B=3"),
        ("translate length_penalty=1.0", "beam.alpha=1.0"),
        ("translate beam.length_penalty=1.0", "beam.alpha=1.0"),
        ("translate length_penalty=gnmt", "beam.length_penalty=gnmt"),
        ("translate beam=4", "beam.B=4"),
        ("translate beam.b=4", "beam.B=4"),
        ("translate +num_beams=4", "beam.B=4"),
        ("translate --beam-size=4", "beam.B=4"),
        ("translate --beam.B=4", "beam.B=4"),
        ("translate do_sample=true", "beam.algorithm=sample"),
        ("translate do_sample=false", "beam.algorithm=beam"),
        ("transcribe time_stamps=true", "timestamps=true"),
        ("transcribe hotwords_bonus=2", "hotword_bonus=2"),
        ("translate beam.device=cpu", "device=cpu"),
        ("translate compute_type=int8", "precision=int8"),
        ("translate model=t5-small", "checkpoint=t5-small"),
        ("translate source=a.txt", "input=a.txt"),
        ("evaluate -m beam_size=1,2", "beam.B=1,2"),
        ("evaluate -m beam.alpah=0,1 beam.B=1,2", "beam.alpha=0,1"),
        ("evaluate -m beam.length_penalty=0.6,1 beam.B=1,2", "beam.alpha=0.6"),
        ("evaluate sweep=beam max_new_token=9", "beam.max_len=9"),
        ("evaluate references=a.de", "reference=a.de"),
        ("evaluate split=val", "data.split=val"),
        ("evaluate data=val", "data.split=val"),
        ("train lr=0.1", "train.learning_rate=0.1"),
        ("train model.widht=64", "model.width=64"),
    ],
)
def test_the_commands_name_the_key(cli, tmp_path, command, meant):
    done = cli(*command.split())
    assert done.code == 1 and done.err.endswith(f"did you mean {meant}?\n") and done.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_misspelt_config_gets_one_line_with_the_choices(cli):
    done = cli("evaluate", "beam=gredy")
    assert done.code == 1 and "default greedy mbr" in done.err and done.err.count("\n") == 1


def test_nothing_is_guessed_for_a_key_like_no_other(cli):
    assert cli("translate", "colour=red").err == "error: there is no key colour: --help lists the keys\n"


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("transcribe", "word_timestamps"),
        ("transcribe", "clip_timestamps"),
        ("transcribe", "no_timestamps"),
        ("transcribe", "begin_suppress_tokens"),
        ("translate", "encoder_repetition_penalty"),
        ("translate", "encoder_no_repeat_ngram_size"),
        ("translate", "bos_token_id"),
        ("translate", "top_h"),
    ],
)
def test_option_with_a_different_meaning_is_not_suggested(cli, command, key):
    assert cli(command, f"{key}=1").err == f"error: there is no key {key}: --help lists the keys\n"


@pytest.mark.parametrize(
    ("options", "meant"),
    [
        ({"num_beams": 3}, "translate(..., B=3)"),
        ({"length_penalty": 1.0}, "alpha=1.0"),
        ({"no_repeat_ngram_size": 2}, "translate(..., no_repeat_ngram=2)"),
        ({"glosary": "a.csv"}, "translate(..., glossary='a.csv')"),
        ({"device": "cpu"}, "Translator.load(..., device='cpu')"),
        ({"tgt_lang": "de"}, "Translator.load(..., target_lang='de')"),
    ],
)
def test_translate_names_the_keyword(options, meant):
    with pytest.raises(WidebeamError, match=f"did you mean .*{re.escape(meant)}"):
        HashModel(4).translator().translate(["1"], **options)


@pytest.mark.parametrize(
    ("options", "meant"),
    [
        ({"B": 3}, "translate(..., B=3)"),
        ({"length_penalty": 0.6}, "translate(..., alpha=0.6)"),
        ({"compute_type": "int8"}, "Translator.load(..., precision='int8')"),
        ({"taks": "x"}, "Translator.load(..., task='x')"),
    ],
)
def test_load_names_the_keyword(options, meant):
    with pytest.raises(WidebeamError, match=f"did you mean {re.escape(meant)}"):
        Translator.load("nowhere", **options)
