"""Required terms and target prefixes are promises about text, whichever tokens spell it."""

import pickle
import random
import re
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine import ModelInfo, Translator
from engine.languages.words import has_term
from engine.pipeline.automata import phrase
from engine.search.phrases import Phrases
from engine.tokenization.token_bytes import Spellings
from tests.support import tiny
from tests.support.helpers import alphas, assert_answers, hub_translator, random_translator
from tests.support.nan_buffers import nan_filled_buffers  # noqa: F401
from tests.support.oracles import EOS, HashModel, brute_force, power

RULES = ["classic", "transformers", "ctranslate2"]


class Pieces:
    """A user's tokeniser with the least that one must have. It takes the longest piece first, and marks words."""

    unk = None

    def __init__(self, *pieces):
        self.pieces_in_order = ["", *pieces]

    def encode(self, texts, target=False):
        pattern = "|".join(map(re.escape, sorted(self.pieces_in_order[1:], key=len, reverse=True)))
        marked = (" " + " ".join(text.split()) for text in texts)
        return [[self.pieces_in_order.index(piece) for piece in re.findall(pattern, text)] for text in marked]

    def decode(self, sequences):
        return ["".join(self.pieces_in_order[token] for token in sequence).strip() for sequence in sequences]


class Scripted(HashModel):
    """It wants to say one of some outputs, each a little less than the one before. Off them, it wants to stop."""

    def __init__(self, size, outputs):
        super().__init__(size)
        self.outputs = [(*output, EOS) for output in outputs]

    def _log_probs(self, source, prefix):
        logits = torch.full((self.size,), -20.0)
        logits[EOS] = -15
        for place, output in reversed(list(enumerate(self.outputs))):
            if output[: len(prefix)] == prefix and len(prefix) < len(output):
                logits[output[len(prefix)]] = -place
        return logits.log_softmax(0).tolist()


def translator_of(model, tokenizer):
    return Translator(model, tokenizer, ModelInfo(model.size, start=EOS, eos=EOS), workers=1)


def scripted(*outputs, also=()):
    """Each output is written with a bar between its tokens."""
    pieces = list(dict.fromkeys([*"|".join(outputs).split("|"), *also, " ", "?"]))
    tokens = [[pieces.index(piece) + 1 for piece in output.split("|")] for output in outputs]
    return partial(translator_of(Scripted(len(pieces) + 1, tokens), Pieces(*pieces)).translate, ["?"])


def contains(text, term):
    """The oracle. Its only letters of a spaced script are ASCII and ä."""
    letter, body = "[A-Za-zä0-9]", term.removesuffix("*")
    before = f"(?<!{letter})" if re.match(letter, body) else ""
    after = f"(?!{letter})" if re.match(letter, term[-1]) else ""
    return re.search(before + re.escape(body) + after, text) is not None


SMALL = Pieces(" ", "a", " a", "b", "(a", "b.")
small_terms = st.sampled_from(["a", "b", "ab", "aa", "a*", "ab*", "a a", "a b", "b.", "(a", "(ab"])

# Without the plain search that goes first, so that every sentence is searched in banks.
banks_only = patch("engine.pipeline.job_group.without_terms", lambda request: request)


@banks_only
@given(st.integers(0, 99), st.lists(small_terms, max_size=2), alphas)
def test_whole_words_with_a_wide_beam_equal_brute_force(seed, terms, alpha):
    model = HashModel(7, seed)
    (result,) = translator_of(model, SMALL).translate(["b"], required=[terms], B=260, alpha=alpha, max_len=3)
    answers = brute_force(partial(model.log_probs, (1, 4)), 7, 3, power(alpha))
    if answers := [a for a in answers if all(contains(SMALL.decode([a[0]])[0], term) for term in terms)]:
        assert_answers(result, answers[:1])
    assert ("missing_term" in result.flags) == (not answers)


@banks_only
@given(st.integers(0, 99), st.lists(st.lists(small_terms, max_size=3), min_size=1, max_size=3), st.data())
def test_any_beam_places_whole_words_whatever_its_neighbours_need(seed, required, data):
    options = {"rule": data.draw(st.sampled_from(RULES)), "B": data.draw(st.sampled_from([1, 2, 4, 12]))}
    translate = partial(translator_of(HashModel(7, seed, eos_bias=2.0), SMALL).translate, **options)
    for terms, result in zip(required, translate(["b"] * len(required), required=required), strict=True):
        assert all(contains(result.text, term) for term in terms) and not result.missing_terms
        assert [result] == translate(["b"], required=[terms])


@banks_only
def test_a_sentence_without_terms_is_unchanged_in_a_beam_wider_than_the_shortlist():
    translate = partial(random_translator("gru").translate, B=14, n_best=14, rule="transformers")
    beside = translate(["5 6 7", "8 9"], required=[[], ["4"]])[0]
    assert [h.tokens for h in beside.hypotheses] == [h.tokens for h in translate(["5 6 7"])[0].hypotheses]


@given(st.integers(0, 99), st.sampled_from(RULES), st.sampled_from([1, 3]), st.data())
def test_an_output_that_already_has_its_terms_is_unchanged(seed, rule, B, data):
    tokenizer = Pieces(" ", "中", "国", "中国", " 中", "人中", "国人", "人", " a")
    translate = partial(translator_of(HashModel(10, seed, eos_bias=-1), tokenizer).translate, ["人"], rule=rule, B=B)
    (free,) = translate(max_len=12)
    terms = data.draw(st.lists(st.sampled_from(re.findall("[中国人]{1,2}", free.text) or [""]), max_size=3))
    assert translate(required=[terms], max_len=12) == [free]


@given(st.integers(0, 99), st.sampled_from(RULES), small_terms)
def test_every_one_of_the_n_best_has_the_terms_and_none_is_lost_from_the_plain_search(seed, rule, term):
    translator = translator_of(HashModel(7, seed, eos_bias=1), SMALL)
    translate = partial(translator.translate, ["b"], rule=rule, B=4, n_best=4, max_len=20)
    found = translate(required=[[term]])[0].hypotheses
    assert all(contains(h.text, term) for h in found) and len({tuple(h.tokens) for h in found}) == len(found)
    assert found == sorted(found, key=lambda h: -h.score)
    assert all(h in found or h.score <= found[-1].score for h in translate()[0].hypotheses if contains(h.text, term))


def is_complete(term, tokens, spellings):
    automaton = phrase(term, spellings)
    phrases = Phrases(1, 1, len(automaton.missing), len(automaton.edges), torch.from_numpy(spellings.kinds))
    phrases.admit(slice(1), [[automaton]])
    states = phrases.starts
    for token in [*tokens, spellings.eos]:
        states = phrases.after(states, torch.tensor([[token]]))
    complete = not phrases.missing(states).any()
    assert automaton.occurs_in([*tokens, spellings.eos], spellings.kinds) == complete
    return complete


def test_the_automaton_and_the_check_agree_with_a_regular_expression():
    rng, alphabet = random.Random(0), "ab .(中国"
    for _ in range(60):
        longer = {"".join(rng.choices(alphabet, k=rng.randint(2, 4))) for _ in range(30)}
        tokenizer = Pieces(*alphabet, *sorted(piece for piece in longer if not piece.endswith(" ")))
        spellings = Spellings(tokenizer, len(tokenizer.pieces_in_order), EOS)
        for _ in range(15):
            tokens = rng.choices(range(1, spellings.size), k=6)
            text = tokenizer.decode([tokens])[0]
            start = rng.randrange(len(text))
            if (term := text[start : start + rng.randint(1, 5)].strip()) and "  " not in text:
                term += rng.choice(["", "*"])
                assert is_complete(term, tokens, spellings) == has_term(text, term) == contains(text, term)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("outputs", "term", "expected"),
    [
        ([" Ei|chen|creme", " ein| Ei|."], "Ei", "ein Ei."),
        ([" Ei|chen|creme", " ein| Ei|."], "Ei*", "Eichencreme"),
        ([" Miet|Auto", " ein| Auto"], "Auto", "ein Auto"),
        ([" ein| (|Auto|)", " ein| Auto"], "Auto", "ein (Auto)"),
        ([" X|1|0", " X|1"], "X1", "X1"),
        ([" 我|爱中|国人", " 中国"], "中国", "我爱中国人"),
        ([" 私|は|東|京|へ", " 東京"], "東京", "私は東京へ"),
        ([" ฉัน|รัก|แมว", " |รัก"], "รัก", "ฉันรักแมว"),
        ([" 使用|GPU|的", " GPU"], "GPU", "使用GPU的"),
    ],
)
def test_the_best_output_with_the_whole_term_wins(outputs, term, expected, rule):
    (result,) = scripted(*outputs, also=[" Auto"])(required=[[term]], rule=rule, alpha=0)
    assert (result.text, result.flags) == (expected, ())


@pytest.mark.parametrize("B", [1, 5])
def test_a_term_in_an_unspaced_script_is_placed_with_no_space(B):
    translate = scripted(" 我|爱|你", also=["中", "国", "朋友", *" abcdef", " 中国", " 朋友"])
    (result,) = translate(required=[["中国", "朋友"]], B=B)
    assert "中国" in result.text and "朋友" in result.text and " " not in result.text


def test_a_term_inside_a_longer_word_is_reported_missing():
    (result,) = scripted(" Auto|bahn")(required=[["Auto"]], target_prefix=["Autobahn"], max_len=2, rule="classic")
    assert result.text == "Autobahn" and result.missing_terms == ("Auto",)


@pytest.mark.parametrize("family", ["bart", "t5", "marian", "nllb"])
def test_real_vocabularies_find_a_term_wherever_it_is_a_word(checkpoints, family):
    spellings = Translator.load(checkpoints(family), **tiny.LANGUAGES.get(family, {})).engine.model.spellings
    texts = ["Frau", "Die Frau.", "Die Frauen", "DieFrau", "Frauen Frau"]
    cases = [(text, "Frau") for text in texts]
    if family == "bart":  # it spells these byte by byte
        cases += [(text, "Frau") for text in ("„Frau“", '"Frau"', "(Frau)", "äFrau", "Frauä", "中Frau国")]
        cases += [("我爱中国人", "中国"), ("我爱中人", "中国"), ("Der Bär.", "Bär"), ("Der Bör.", "Bär")]
    for text, term in cases:
        tokens = spellings.tokenizer.encode([text], target=True)[0]
        assert is_complete(term, tokens, spellings) == contains(text, term), text


def test_a_tokeniser_that_shows_no_bytes_and_lacks_some_ids_still_gets_its_terms():
    class Bytes:
        unk = None

        def encode(self, texts, target=False):
            return [list(text.encode()) for text in texts]

        def decode(self, sequences):
            return [bytes([list(range(256))[t] for t in each]).decode(errors="replace") for each in sequences]

    translator = translator_of(HashModel(260, eos_bias=6.0), Bytes())
    (result,) = translator.translate(["a"], required=[["Bär"]], B=2, banned_tokens=[256, 257, 258, 259])
    assert contains(result.text, "Bär")
    assert len(pickle.dumps(phrase("Bär", translator.engine.model.spellings))) < 2000


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


def test_terms_need_no_larger_tensors_than_the_plain_search():
    def largest(**options):
        with Largest() as seen:
            HashModel(300).translator().translate(["1"], B=256, max_len=1, **options)
        return seen.elements

    assert largest(required=[["5 6 7", "8", "9 10", "11"]]) <= 1.1 * largest()


@given(st.integers(0, 99), st.sampled_from(["a", "a a", "ab", "a b", "a ", "b ", "b(a"]), st.data())
def test_every_search_starts_with_exactly_the_prefix(seed, prefix, data):
    searches = [{"rule": rule, "B": B} for rule in [*RULES, "competing"] for B in (1, 3)]
    searches += [{"algorithm": "sample", "B": 3}, {"algorithm": "best_first"}, {"B": 4, "groups": 2}]
    searches += [{"algorithm": "exact", "node_budget": 30}, {"no_repeat_ngram": 1}]
    tokenizer = Pieces(" ", "a", " a", " ab", "b", "bb", "(a", "b.", ".")
    translate = partial(translator_of(HashModel(10, seed), tokenizer).translate, **data.draw(st.sampled_from(searches)))
    prefixed, free = translate(["a", "b"], target_prefix=[prefix, None])
    assert prefixed.hypotheses and all(h.text.startswith(prefix) for h in prefixed.hypotheses)
    assert all(text.startswith(prefix) for text in tokenizer.decode([h.tokens for h in prefixed.hypotheses]))
    assert [h.tokens for h in free.hypotheses] == [h.tokens for h in translate(["b"])[0].hypotheses]


@given(st.integers(0, 99), alphas)
def test_a_cut_word_with_a_wide_beam_equals_brute_force(seed, alpha):
    model, tokenizer = HashModel(6, seed), Pieces(" a", " ab", " abc", "d", "c")
    (result,) = translator_of(model, tokenizer).translate(["a"], target_prefix=["ab"], B=64, alpha=alpha, max_len=3)
    answers = brute_force(partial(model.log_probs, (1,)), 6, 3, power(alpha))
    assert_answers(result, [answer for answer in answers if tokenizer.decode([answer[0]])[0].startswith("ab")][:1])


@pytest.mark.parametrize("rule", RULES)
def test_a_final_space_starts_a_word_and_a_cut_word_is_tokenised_afresh(rule):
    translate = partial(scripted(" Der| Zug|bahnhof", " Der| Zug| hält"), rule=rule)
    assert translate(target_prefix=["Der Zug "])[0].text == "Der Zug hält"
    assert translate(target_prefix=["Der  Zug\u00a0"])[0].text == "Der  Zug\u00a0hält"
    translate = partial(scripted(" Die| Regierung| tagt", also=[" Regier", "un"]), rule=rule)
    assert translate(target_prefix=["Die Regierun"])[0].text == "Die Regierung tagt"


def test_under_a_peers_rule_the_unforced_end_of_a_prefix_adds_nothing_to_the_score():
    model, tokenizer = Scripted(5, [[1], [2, 4]]), Pieces(" a", " b", " bc", " d")
    (result,) = translator_of(model, tokenizer).translate(["a"], target_prefix=["b"], rule="transformers")
    assert result.text == "b d" and result.hypotheses[0].log_prob < -1
    assert result.hypotheses[0].score == pytest.approx(0, abs=1e-3)


def test_t5_gives_whole_words_and_exact_prefixes():
    translate = hub_translator("google-t5/t5-small", task="translation_en_to_de").translate
    lines = ["I like oak cream.", "He drives on the motorway.", "The ferry was cancelled."]
    terms = ["Ei", "Auto", "Fährschiff"]
    for term, result in zip(terms, translate(lines, required=[[term] for term in terms]), strict=True):
        assert re.search(rf"\b{term}\b", result.text) and not result.flags
    lines = ["The train station is closed.", "The government has decided."]
    train, government = translate(lines, target_prefix=["Der Zug ", "Die Regierun"])
    assert train.text.startswith("Der Zug ") and government.text.startswith("Die Regierung ")
