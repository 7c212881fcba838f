"""A tokeniser from each form of files that `layout.TOKENIZER_FORMS` lists."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor

from engine.checkpoints.layout import TOKENIZER, read_json, tokenizer_form, why_no_tokenizer
from engine.checkpoints.pretrained import families, sections
from engine.checkpoints.pretrained.families.mbart import is_mbart_50
from engine.checkpoints.pretrained.whole_tokens import WholeTokens
from engine.errors import WidebeamError
from engine.models.protocol import ModelInfo
from engine.tokenization.causal_tokenizer import CausalTokenizer
from engine.tokenization.sentencepiece_tokenizer import SentencePieces, WholeToken, read_model
from engine.tokenization.tokenizer import SPECIAL_TOKENS, Subwords

# M2M100's tags follow its vocab.json, in this order.
_M2M100_LANGUAGES = {
    "m2m100": """af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr
    ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt
    ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu""",
    "wmt21": "en ha is ja cs ru zh de",
}
# mBART's tags follow its pieces, in this order. mBART-25 has the first 25.
_MBART_LANGUAGES = """ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV
my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN
mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"""


def check(options: dict[str, Any]) -> None:
    if options.get("separate_vocabs"):
        raise WidebeamError("unsupported setting in tokenizer_config.json: separate_vocabs")


def read(path: Path, config: dict[str, Any], options: dict[str, Any], info: ModelInfo) -> Subwords | SentencePieces:
    check(options)
    family = config["model_type"]
    form, tidy = tokenizer_form(path), bool(options.get("clean_up_tokenization_spaces"))
    if form is None:
        raise WidebeamError(why_no_tokenizer(path))
    try:
        if info.decoder_only and form != "tokenizers" and (family, form) != ("gpt2", "byte_level"):
            raise WidebeamError(
                f"{path} has no {TOKENIZER}: load its tokeniser in transformers, and save it there again"
            )
        whole = WholeTokens(path, families.of(config), options, info)
        if form in ("marian", "m2m100", "mbart", "spiece"):
            return _sentence_pieces(path, form, config, options, whole, tidy)
        definition = _saved(path, family, options) if form == "tokenizers" else _rebuilt(path, form, options, whole)
        return (CausalTokenizer if info.decoder_only else Subwords)(whole.mark(definition), tidy)
    except WidebeamError:
        raise
    except Exception as error:  # the two libraries raise nothing narrower
        raise WidebeamError(f"cannot read the tokeniser in {path}: {error}") from None


def _sentence_pieces(
    path: Path, form: str, config: dict[str, Any], options: dict[str, Any], whole: WholeTokens, tidy: bool
) -> SentencePieces:
    if form == "marian":
        source, target = read_model(path / "source.spm"), read_model(path / "target.spm")
        ids = read_json(path / "vocab.json")
        is_tag = families.FAMILIES["marian"].language_of
        usual = [WholeToken(index, piece) for piece, index in ids.items() if is_tag(piece)]
    elif form == "m2m100":
        source = target = read_model(path / "sentencepiece.bpe.model")
        ids = read_json(path / "vocab.json")
        codes = _M2M100_LANGUAGES[options.get("language_codes", "m2m100")].split()
        usual = [WholeToken(len(ids) + i, f"__{code}__") for i, code in enumerate(codes)]
    elif form == "mbart":
        source = target = read_model(path / "sentencepiece.bpe.model")
        ids = _numbered(source, SPECIAL_TOKENS, replaced=3)
        codes = _MBART_LANGUAGES.split()[: None if is_mbart_50(config, options) else 25]
        usual = [WholeToken(len(ids) + i, text) for i, text in enumerate([*codes, "<mask>"])]
    elif config["model_type"] == "pegasus":
        source = target = read_model(path / "spiece.model")
        added = ["<mask_1>", "<mask_2>", *(f"<unk_{i}>" for i in range(2, options.get("offset", 103)))]
        ids = _numbered(source, ["<pad>", "</s>", *added], replaced=2)
        usual = [WholeToken(ids[text], text) for text in added]
    else:
        source = target = read_model(path / "spiece.model")
        ids = _numbered(source)
        count = options.get("extra_ids", 100)  # they are numbered down from the end of the vocabulary
        usual = [WholeToken(len(ids) + count - 1 - i, f"<extra_id_{i}>") for i in range(count)]
    return SentencePieces(source, target, ids, whole.beside(ids.get, usual), tidy)


def _numbered(model: SentencePieceProcessor, first: Sequence[str] = (), replaced: int = 0) -> dict[str, int]:
    """The model's pieces in order, with other tokens in place of the first few."""
    pieces = [*first, *model.id_to_piece(list(range(replaced, len(model))))]
    return {piece: index for index, piece in enumerate(pieces)}


def _saved(path: Path, family: str, options: dict[str, Any]) -> str:
    """The text of tokenizer.json, with the sections that the tokeniser's class overrides in transformers."""
    definition = (path / TOKENIZER).read_text(encoding="utf-8")
    class_name = options.get("tokenizer_class") or ""
    if family in ("t5", "mt5") and (class_name or "T5Tokenizer").startswith("T5Tokenizer"):
        return _apply_t5_overrides(definition)
    if family == "llama" and class_name.startswith("LlamaTokenizer"):
        return _apply_llama_overrides(definition, options)
    return definition


def _apply_llama_overrides(definition: str, options: dict[str, Any]) -> str:
    """Older SentencePiece files put a space after every control token, and double a prompt's leading space."""
    if "ByteLevel" in json.dumps([sections.read(definition, key) for key in ("pre_tokenizer", "decoder")]):
        return definition
    scheme = "never" if options.get("add_prefix_space") is False else "always" if options.get("legacy") else "first"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return sections.replace(sections.replace(definition, "normalizer", None), "pre_tokenizer", metaspace)


def _apply_t5_overrides(definition: str) -> str:
    """Flan-T5's file would make a token of the space before an added token."""
    words = sections.read(definition, "pre_tokenizer") or {}
    if words.get("type") != "Metaspace":
        return definition
    steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}]
    return sections.replace(definition, "pre_tokenizer", {"type": "Sequence", "pretokenizers": steps})


def _rebuilt(path: Path, form: str, options: dict[str, Any], whole: WholeTokens) -> str:
    """What tokenizer.json would hold for a RoBERTa or BERT vocabulary that was saved without one."""
    if form == "byte_level":
        space = bool(options.get("add_prefix_space"))
        backend = tokenizers.ByteLevelBPETokenizer(str(path / "vocab.json"), str(path / "merges.txt"), space)
        end, start = ((text, backend.token_to_id(text)) for text in ("</s>", "<s>"))
        if None not in (*end, *start):  # GPT-2's has neither
            backend.post_processor = tokenizers.processors.RobertaProcessing(end, start, add_prefix_space=space)
        mask = backend.token_to_id("<mask>")
        usual = [] if mask is None else [WholeToken(mask, "<mask>", lstrip=True)]
    else:
        backend = tokenizers.BertWordPieceTokenizer(
            str(path / "vocab.txt"),
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            strip_accents=options.get("strip_accents"),
            lowercase=options.get("do_lower_case", True),
        )
        usual = []
    for token in whole.beside(backend.token_to_id, usual):
        flags = {key: getattr(token, key) for key in ("single_word", "lstrip", "rstrip", "normalized")}
        backend.add_special_tokens([tokenizers.AddedToken(token.content, **flags)])
    return str(backend.to_str())
