"""The real clients against a loopback server. Their answers must equal the library's."""

from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.parse import urlencode

import pytest

from engine import Transcriber, Translator
from tests.support.helpers import corpus_file, hub_translator
from tests.support.serving import serving

openai, libre = pytest.importorskip("openai"), pytest.importorskip("libretranslatepy")


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def t5():
    translator = hub_translator("google-t5/t5-small")
    with serving(translator, api_key="sesame") as server:
        yield translator, server


def german(translator, lines, **options):
    return translator.translate(lines, task="translation_en_to_de", **options)


@pytest.mark.pretrained
def test_libretranslatepy_lists_and_translates_each_direction(t5):
    translator, server = t5
    client, line = libre.LibreTranslateAPI(server.url, "sesame"), "Good morning & welcome. It costs 5 €."
    languages = {each["code"]: each for each in client.languages()}
    assert languages["en"]["targets"] == ["de", "fr", "ro"] and languages["de"]["name"] == "German"
    for target in ("de", "fr"):
        assert (
            client.translate(line, "en", target)
            == translator.translate([line], task=f"translation_en_to_{target}")[0].text
        )
    for asking, source, status in ((client, "es", 400), (libre.LibreTranslateAPI(server.url, "wrong"), "en", 403)):
        with pytest.raises(HTTPError) as refusal:
            asking.translate(line, source, "de")
        assert refusal.value.code == status


@pytest.mark.pretrained
def test_json_forms_and_queries_give_the_same_answers(t5):
    translator, server = t5
    lines, fields = ["The car is red.", "", "Thank you."], {"source": "auto", "target": "de", "api_key": "sesame"}
    expected = [result.text for result in german(translator, lines, B=2, alpha=0.5)]
    form = urlencode(fields | {"q": lines, "B": 2, "alpha": 0.5}, doseq=True)
    for status, answer in (
        server.ask("/translate", fields | {"q": lines, "B": 2, "alpha": 0.5, "format": None}),
        server.ask("/translate", form),
        server.ask(f"/translate?{form}", method="GET"),
    ):
        assert (status, answer["translatedText"], answer["flags"]) == (200, expected, [[], [], []])
        assert answer["detectedLanguage"][0]["language"] == "en"


@pytest.mark.pretrained
def test_alternatives_html_and_required_terms(t5):
    translator, server = t5

    def ask(text, **more):
        return server.ask("/translate", {"q": text, "target": "de", "api_key": "sesame", **more})[1]

    first, second = german(translator, ["The car is red.", "Thank you."], n_best=3)
    assert ask("The car is red.", alternatives=2)["alternatives"] == [each.text for each in first.hypotheses[1:]]
    both = ask("<p>The car is red. Thank you.</p>", alternatives=1, format="html")
    assert both["translatedText"] == f"<p>{first.text} {second.text}</p>"
    assert both["alternatives"] == [f"<p>{first.hypotheses[1].text} {second.hypotheses[1].text}</p>"]
    assert "Wagen" in ask("The car is red.", required=["Wagen"])["translatedText"]
    assert "Wagen" in ask(["The car is red."], glossary={"car": "Wagen"})["translatedText"][0]


def test_a_model_with_tags_takes_its_languages_from_each_request(checkpoints):
    translator = Translator.load(checkpoints("nllb"))
    with serving(translator, {"max_len": 8}) as server:
        client = libre.LibreTranslateAPI(server.url)
        assert [(each["code"], each["targets"]) for each in client.languages()] == [
            (c, ["en", "de"]) for c in ("de", "en")
        ]
        for source, target in (("en", "de"), ("de", "en")):
            (expected,) = translator.translate(["the cat"], source_lang=source, target_lang=target, max_len=8)
            assert client.translate("the cat", source, target) == expected.text
        assert "source is missing" in server.ask("/translate", {"q": "a", "target": "de"})[1]["error"]


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    from tests.support import tiny_lms

    tiny_lms.save("llama", folder := tmp_path_factory.mktemp("lm"))
    translator = Translator.load(folder)
    with serving(translator) as server:
        yield translator, client_of(server), server


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"max_len": 16}),
        ({"temperature": 0, "top_p": 1, "seed": 3, "max_tokens": 5}, {"B": 1, "max_len": 5}),
        ({"n": 2, "best_of": 7, "max_tokens": 5}, {"B": 7, "n_best": 2, "max_len": 5}),
        (
            {"temperature": 0.7, "top_p": 0.9, "seed": 3, "n": 3, "max_tokens": 6},
            {"algorithm": "sample", "temperature": 0.7, "top_p": 0.9, "seed": 3, "B": 3, "max_len": 6},
        ),
        ({"extra_body": {"chat": True, "allowed": ["yes", "no"]}}, {"chat": True, "allowed": ["yes", "no"]}),
    ],
)
def test_openai_completions_equal_the_librarys(lm, theirs, ours):
    translator, client, _ = lm
    prompts = ["the old cat", "a\n"]
    answer = client.completions.create(model="anything", prompt=prompts, **theirs)
    expected = [each for result in translator.translate(prompts, **ours) for each in result.hypotheses]
    assert [(c.index, c.text, c.finish_reason) for c in answer.choices] == [
        (index, each.text, "length" if each.end is None else "stop") for index, each in enumerate(expected)
    ]
    assert answer.usage.prompt_tokens == sum(map(len, translator.source_tokens(prompts, chat=ours.get("chat"))))


def test_openai_stops_echo_logprobs_streams_and_errors(lm):
    translator, client, server = lm
    options = {"model": "tiny", "prompt": "the old cat", "temperature": 0, "extra_body": {"min_len": 16}}
    best = translator.translate(["the old cat"], B=1, min_len=16, max_len=16)[0].hypotheses[0]
    stop = best.text[-4:-2]
    (stopped,) = client.completions.create(**options, stop=["never", stop], echo=True).choices
    assert (stopped.text, stopped.finish_reason) == ("the old cat" + best.text.partition(stop)[0], "stop")
    logprobs = client.completions.create(**options, logprobs=0).choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx(best.token_log_probs) and best.text.startswith(
        "".join(logprobs.tokens)
    )
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)) == best.text
    assert len({client.completions.create(model="", prompt="a", temperature=2).choices[0].text for _ in range(4)}) > 1
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.BadRequestError, match="frequency_penalty is not supported"):
        client.completions.create(**options, frequency_penalty=1)
    assert server.ask("/translate", {"q": "a"})[0] == 404


@pytest.mark.pretrained
def test_openai_transcriptions_equal_the_librarys(tmp_path):
    clips = [corpus_file(f"speech/LJ001-000{number}.flac") for number in (2, 8)]
    hub_translator("google-t5/t5-small")  # which skips the test if there is no hub
    transcriber = Transcriber.load("openai/whisper-tiny", device="cpu")
    expected = transcriber.transcribe(clips, B=2)
    with serving(transcriber, {"B": 2}, max_audio_mb=1, api_key="sesame") as server, ThreadPoolExecutor(2) as pool:

        def ask(file, key="sesame", **options):
            return client_of(server, key).audio.transcriptions.create(model="whisper-1", file=file, **options)

        plain, verbose = pool.submit(ask, clips[0]), pool.submit(ask, clips[1], response_format="verbose_json")
        assert plain.result().text == expected[0].text
        assert [(s.start, s.end, s.text) for s in verbose.result().segments] == [
            (s.start, s.end, s.text) for s in expected[1].segments
        ]
        assert verbose.result().language == "english"
        assert ask(clips[0], response_format="vtt", language="en").startswith("WEBVTT\n\n1\n00:00:0")
        for file, options, status, cause in [
            (b"not sound", {}, 400, "cannot read the file: it is not audio"),
            (clips[0], {"key": "wrong"}, 401, "API key"),
            (clips[0], {"extra_body": {"hotwords": str(clips[0])}}, 400, "hotwords must be a list"),
        ]:
            with pytest.raises(openai.APIStatusError, match=cause) as refusal:
                ask(file, **options)
            assert refusal.value.status_code == status
        assert (
            server.ask("/v1/audio/transcriptions", **{"Content-Length": "9999999", "Authorization": "Bearer sesame"})[0]
            == 413
        )
