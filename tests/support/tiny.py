"""Small random checkpoints of each family, with their tokenisers, as transformers itself saves them."""

import io
import json
import shutil

import sentencepiece
import tokenizers
import torch
import transformers as hf

from engine.training import toy

PAIRS = toy.generate(train=300, held_out=12)
TEXT = [side for pair in PAIRS["train"] for side in pair]
LINES = [source for source, _ in PAIRS["test"]]
FAMILIES = ["t5", "flan", "bart", "marian", "m2m100", "nllb"]
LATER_FAMILIES = ["mt5", "mbart", "mbart50", "pegasus"]  # which only some tests go through
LANGUAGES = {
    "mbart": {"source_lang": "en_XX", "target_lang": "de_DE"},
    "mbart50": {"source_lang": "en_XX", "target_lang": "de_DE"},
    "m2m100": {"source_lang": "en", "target_lang": "de"},
    "nllb": {"source_lang": "eng_Latn", "target_lang": "deu_Latn"},
}

_BART_SHAPE = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "max_position_embeddings": 128}
_BART_SHAPE |= {
    f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("attention_heads", 2), ("ffn_dim", 48))
}


def _pieces(path, texts, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=90, minloglevel=2, character_coverage=1, **options
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [(processor.id_to_piece(i), processor.get_score(i)) for i in range(len(processor))]


def _numbered(path, pieces):
    path.write_text(json.dumps({piece: i for i, piece in enumerate(dict.fromkeys(pieces))}))
    return str(path)


def _merges(pre_tokenizer, alphabet):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 100, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(TEXT, trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def _converted(kind, scratch, name, **special):
    """From a SentencePiece model alone, which is all that the first checkpoints of these families have."""
    _pieces(scratch / name, TEXT, **special)
    return kind.from_pretrained(scratch)


def _tokenizer(family, scratch):
    if family in ("mbart", "mbart50"):
        kind = hf.MBartTokenizer if family == "mbart" else hf.MBart50Tokenizer
        return _converted(kind, scratch, "sentencepiece.bpe.model")
    if family == "pegasus":
        return _converted(hf.PegasusTokenizer, scratch, "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    if family in ("t5", "flan", "mt5"):
        return hf.T5Tokenizer(vocab=_pieces(scratch / "p", TEXT, pad_id=0, eos_id=1, unk_id=2, bos_id=-1), extra_ids=0)
    if family == "bart":
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        return hf.BartTokenizer(**_merges(byte_level(add_prefix_space=False), byte_level.alphabet()))
    if family == "nllb":
        languages = {"src_lang": "eng_Latn", "additional_special_tokens": ["eng_Latn", "deu_Latn"]}
        return hf.NllbTokenizer(**_merges(tokenizers.pre_tokenizers.Metaspace(), []), **languages)
    if family == "marian":
        pieces = [p for side in (0, 1) for p, _ in _pieces(scratch / f"{side}.spm", TEXT[side::2], bos_id=-1)]
        vocabulary = _numbered(scratch / "vocab.json", ["</s>", *pieces, "<pad>"])
        return hf.MarianTokenizer(str(scratch / "0.spm"), str(scratch / "1.spm"), vocabulary)
    pieces = [piece for piece, _ in _pieces(scratch / "p", TEXT)]
    tokenizer = hf.M2M100Tokenizer(
        _numbered(scratch / "vocab.json", ["<s>", "<pad>", "</s>", *pieces]), str(scratch / "p")
    )
    tokenizer.add_tokens(list(tokenizer.lang_token_to_id), special_tokens=True)  # as the published ones have
    return tokenizer


def _model(family, tokenizer):
    size, pad, eos = max(tokenizer.get_vocab().values()) + 1, tokenizer.pad_token_id, tokenizer.eos_token_id
    if family in ("t5", "flan", "mt5"):
        shape = {"d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 48, "num_layers": 2, "decoder_start_token_id": 0}
        if family != "t5":
            shape |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_heads": 3}
        kind = hf.MT5ForConditionalGeneration if family == "mt5" else hf.T5ForConditionalGeneration
        model = kind(kind.config_class(vocab_size=size, **shape))
        if family != "t5":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        return model
    if family == "bart":
        return hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=size, normalize_before=False, **_BART_SHAPE))
    if family in ("mbart", "mbart50"):
        shape = {**_BART_SHAPE, "scale_embedding": True, "decoder_start_token_id": eos if family == "mbart50" else None}
        return hf.MBartForConditionalGeneration(hf.MBartConfig(vocab_size=size, **shape))
    if family == "pegasus":
        shape = {**_BART_SHAPE, "scale_embedding": True, "activation_function": "relu"}
        return hf.PegasusForConditionalGeneration(hf.PegasusConfig(vocab_size=size, **shape))
    if family == "marian":
        tokens = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": eos, "forced_eos_token_id": eos}
        shape = {**_BART_SHAPE, "activation_function": "swish", "scale_embedding": True}
        model = hf.MarianMTModel(hf.MarianConfig(vocab_size=size, **shape, **tokens))
        model.generation_config.update(bad_words_ids=[[pad]], renormalize_logits=True)
        return model
    if family == "m2m100":
        size = max(tokenizer.lang_code_to_id.values()) + 1 + tokenizer.num_madeup_words
    model = hf.M2M100ForConditionalGeneration(hf.M2M100Config(vocab_size=size, **_BART_SHAPE))
    model.generation_config.suppress_tokens = [pad]  # its position code treats a generated pad specially
    return model


@torch.no_grad()
def save(family, folder):
    from tests.support import tiny_lms  # which imports this module

    if family in tiny_lms.CONFIGS:
        return tiny_lms.save(family, folder)
    scratch = folder / "scratch"
    scratch.mkdir(parents=True)
    tokenizer = _tokenizer(family, scratch)
    torch.manual_seed(0)
    model = _model(family, tokenizer)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            gain = 0.5 if name.endswith((".q.weight", ".k.weight")) else 2.0
            weight.normal_(
                *(
                    (0, gain * weight.shape[1] ** -0.5)
                    if weight.dim() == 2
                    else ("norm.weight" in name or "embedding.weight" in name, 0.2)
                )
            )
    if family == "t5":
        model.shared.weight *= 4
        for name, weight in model.named_parameters():
            weight *= 3 if name.endswith(("wo.weight", ".o.weight")) else 1
    if family in ("bart", "marian", "mbart", "mbart50", "pegasus"):
        model.final_logits_bias.normal_(0, 0.3)
    if family == "marian":
        model.get_input_embeddings().weight[tokenizer.pad_token_id] = 0  # as in OPUS-MT, which CTranslate2 assumes
    _make_endings_likely(model.eval(), tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def edited(original, folder, **changes):
    """A copy of a checkpoint, with new values in some of its JSON files."""
    shutil.copytree(original, folder)
    for name, values in changes.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()) | values))
    return folder


def _make_endings_likely(model, tokenizer):
    """Move EOS's output row until it is the best token at about one position in seven."""
    batch = tokenizer(LINES, padding=True, return_tensors="pt")
    inputs = torch.randint(4, 80, (len(LINES), 12))
    states = []
    hook = model.lm_head.register_forward_hook(lambda module, args, out: states.append(args[0].flatten(0, 1)))
    logits = model(**batch, decoder_input_ids=inputs).logits.flatten(0, 1)
    hook.remove()
    wanted = logits.amax(1) - 1.5 + 1.5 * torch.randn(len(logits))
    fit = torch.linalg.lstsq(states[0].double(), wanted[:, None].double(), driver="gelsd")  # the default varies by run
    model.lm_head.weight[tokenizer.eos_token_id] = fit.solution[:, 0]
