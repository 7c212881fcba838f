"""A small random Whisper with a vocabulary of bytes, as the hub would hold it and in openai-whisper's classes."""

import importlib
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import tiktoken
import tokenizers
import torch
import transformers as hf
import whisper

from benchmarks.whispers import openai_model

LANGUAGES = list(whisper.tokenizer.LANGUAGES)[:5]
CONTROLS = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm", "startofprev"]
NAMES = [f"<|{name}|>" for name in (*CONTROLS, "nospeech", "notimestamps", *(f"{i / 50:.2f}" for i in range(1501)))]
END, FIRST_TIME, POSITIONS = 256, 256 + len(CONTROLS) + 2, 48

_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_PRINTABLE = [ord(character) for character in _ALPHABET if ord(character) < 256]
_BYTES = _PRINTABLE + sorted(set(range(256)) - set(_PRINTABLE))
_ENCODING = tiktoken.Encoding(
    "bytes",
    pat_str=r"\s?\S+|\s+",
    mergeable_ranks={bytes([byte]): token for token, byte in enumerate(_BYTES)},
    special_tokens={name: END + place for place, name in enumerate(NAMES)},
)


@torch.no_grad()
def save(folder, bins=80, decoder_layers=2, multilingual=True, encoder_layers=1):
    backend = tokenizers.ByteLevelBPETokenizer({piece: token for token, piece in enumerate(_ALPHABET)}, [])
    backend.add_special_tokens(NAMES)
    shape = {"d_model": 32, "max_target_positions": POSITIONS}
    shape |= {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    for side in ("encoder", "decoder"):
        shape |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
    tokens = {f"{name}_token_id": END + (name == "decoder_start") for name in ("bos", "eos", "pad", "decoder_start")}
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=END + len(NAMES), num_mel_bins=bins, begin_suppress_tokens=None, **shape, **tokens)
    )
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, 2 * weight[0].numel() ** -0.5)
        else:
            weight.normal_("norm.weight" in name, 0.2)
    # The first column of the embeddings becomes a bias, which balances letters, timestamps and EOS.
    decoder = model.model.decoder
    decoder.layer_norm.weight[0], decoder.layer_norm.bias[0] = 0, 4
    decoder.embed_positions.weight *= 8
    bias = decoder.embed_tokens.weight[:, 0]
    bias[:], bias[64:90], bias[220], bias[END] = -4, 0, 0.3, 0.85
    bias[FIRST_TIME::25] = -torch.arange(61) / 40 + 0.3
    with _vocabulary():
        banned = whisper.tokenizer.get_tokenizer(True, num_languages=len(LANGUAGES)).non_speech_tokens
    model.generation_config = hf.GenerationConfig(suppress_tokens=list(banned), is_multilingual=multilingual, **tokens)
    model.save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    return folder


@contextmanager
def _vocabulary():
    get = whisper.tokenizer.get_tokenizer.__wrapped__  # without its cache
    with (
        patch.object(whisper.tokenizer, "get_encoding", lambda **_: _ENCODING),
        patch.object(whisper.tokenizer, "get_tokenizer", get),
        patch.object(whisper.decoding, "get_tokenizer", get),
        patch.object(importlib.import_module("whisper.transcribe"), "get_tokenizer", get),
    ):
        yield


@contextmanager
def theirs(folder, multilingual=True):
    """openai-whisper tells these facts from the size of the vocabulary."""
    facts = {"is_multilingual": multilingual, "num_languages": len(LANGUAGES)}
    with _vocabulary(), patch.multiple(whisper.model.Whisper, **facts):
        yield openai_model(str(folder))


def noises(count, seconds=3.0, seed=0):
    """Each has its own colour, so that the model tells them apart."""
    random, size = np.random.default_rng(seed), int(seconds * 16000)
    shaped = (np.convolve(random.standard_normal(size), random.standard_normal(40), "same") for _ in range(count))
    return [(noise * 10 ** random.uniform(-4, -1.5)).astype(np.float32) for noise in shaped]
