"""Writing what training made as a folder for transformers and CTranslate2's converter."""

import json
import os
import shutil

import safetensors.torch
import tokenizers

from engine.checkpoints import folder, remembered, tuned
from engine.checkpoints.hub import locate
from engine.checkpoints.layout import CONFIG, GENERATION_CONFIG, TOKENIZER, read_optional_json
from engine.checkpoints.pretrained.families import FAMILIES
from engine.errors import WidebeamError
from engine.io.outputs import replacing_folder
from engine.io.paths import expanded
from engine.models.transformer import Transformer
from engine.tokenization.tokenizer import BOS, EOS, PAD, SPECIAL_TOKENS

_MAX_LENGTH = 256  # for a model that states none, since transformers would stop at 20 tokens


def export_model(checkpoint: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """A fine-tuned model keeps its family, and a Transformer that was trained here becomes an M2M100."""
    source = locate(os.fspath(checkpoint))
    config = read_optional_json(source / CONFIG)
    if remembered.KEY not in config:
        export_m2m100(source, output)
        return
    with replacing_folder(expanded(output)) as staged:
        for name in (CONFIG, GENERATION_CONFIG, folder.WEIGHTS, *tuned.TOKENIZER_FILES):
            if (source / name).is_file():
                shutil.copyfile(source / name, staged / name)
        file = staged / (GENERATION_CONFIG if (staged / GENERATION_CONFIG).is_file() else CONFIG)
        settings = read_optional_json(file)
        if not settings.get("max_new_tokens") and settings.get("max_length") in (None, 20):
            settings["max_length"] = min(_MAX_LENGTH, config.get("max_position_embeddings", _MAX_LENGTH))
            file.write_text(json.dumps(settings, indent=2) + "\n")


def export_m2m100(checkpoint: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    source = locate(os.fspath(checkpoint))
    card = read_optional_json(source / CONFIG)
    if card.get("architecture") != "transformer":
        kind = card.get("architecture") or card.get("model_type") or "adapter"
        raise WidebeamError(
            f"{source} ({kind}) is not a Transformer from widebeam's training. Only those export, and with "
            "export_model the models that it has fine-tuned"
        )
    network, subwords, info = folder.load(source)
    assert isinstance(network, Transformer)
    shape, ours = network.config, network.state_dict()

    theirs = tuned.their_weights(FAMILIES["m2m_100"], network, ours) | {"shared.weight": ours["embedding"]}
    weights = {f"model.{name}": weight for name, weight in theirs.items()}
    tokens = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": EOS}
    config = {
        "model_type": "m2m_100",
        "architectures": ["M2M100ForConditionalGeneration"],
        "vocab_size": shape.vocab_size,
        "d_model": shape.width,
        "encoder_layers": shape.encoder_layers,
        "decoder_layers": shape.decoder_layers,
        **{f"{side}_attention_heads": shape.heads for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": shape.hidden for side in ("encoder", "decoder")},
        "max_position_embeddings": shape.max_positions,
        "activation_function": shape.activation,
        "scale_embedding": True,
        **tokens,
    }
    tokenizer = tokenizers.Tokenizer.from_str(subwords.definition)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", EOS)])
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": shape.max_positions,
        "source_lang": info.source_lang,
        "target_lang": info.target_lang,
        **dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIAL_TOKENS, strict=True)),
    }
    generation = {**tokens, "num_beams": 5, "max_length": _MAX_LENGTH}

    with replacing_folder(expanded(output)) as staged:
        (staged / folder.WEIGHTS).write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
        (staged / TOKENIZER).write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
        for name, content in (("config", config), ("tokenizer_config", options), ("generation_config", generation)):
            (staged / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")
