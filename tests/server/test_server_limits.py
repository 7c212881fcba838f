"""What one client can and can't do to the server, and to the other clients."""

import os
import re
import select
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import Term, Translator, WidebeamError
from engine.server import bodies
from tests.support.helpers import command, random_lines, random_translator
from tests.support.serving import Running, answer_on, serving, wait_until


@pytest.fixture(scope="module")
def small():
    translator = random_translator("transformer")
    with serving(translator, max_body_kb=20, max_texts=8, max_characters=3000, max_B=8, max_output=50) as server:
        yield translator, server


def test_many_clients_with_their_own_settings_get_the_librarys_answers(small):
    translator, server = small
    jobs = [
        (line, {"B": 1 + n % 3, "alpha": n % 4 / 2, "max_len": 5 + n % 7}) for n, line in enumerate(random_lines(60))
    ]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda job: server.ask("/translate", {"q": job[0], **job[1]})[1], jobs))
    assert [a["translatedText"] for a in answers] == [translator.translate([q], **keys)[0].text for q, keys in jobs]
    assert server.metric('widebeam_requests_total{path="/translate",status="200"}') >= 60


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({}, 400, "q is missing"),
        ({"q": 5}, 400, "q must be text"),
        ({"q": "5", "num_beams": 2}, 400, "did you mean B"),
        ({"q": "5", "B": 9}, 400, "from 1 to 8"),
        ({"q": "5", "B": "wide"}, 400, "whole number"),
        ({"q": "5", "algorithm": "sample", "mbr": "chrf"}, 400, "from 1 to 8"),
        ({"q": "5", "algorithm": "exact"}, 400, "one of beam, sample"),
        ({"q": "5", "max_len": 51}, 400, "from 0 to 50"),
        ({"q": "5", "alternatives": 8}, 400, "from 0 to 7"),
        ({"q": "5", "format": "pdf"}, 400, "text, html"),
        ({"q": "5", "glossary": "terms.csv"}, 400, "must be an object"),
        ({"q": "5", "allowed": "names.txt"}, 400, "must be a list"),
        ({"q": "5", "hotwords": "names.txt"}, 400, "must be a list"),
        ({"q": "5", "checkpoint": "other"}, 400, "no field 'checkpoint'"),
        ({"q": "5", "anti_lm": "other"}, 400, "no field 'anti_lm'"),
        ({"q": ["5", "6"], "required": [["7"]]}, 400, "each of the 2 texts"),
        ({"q": "\ud800"}, 400, "not valid Unicode"),
        ({"q": "5", "protect": "maybe"}, 400, "protect must be true or false, not 'maybe'"),
        ({"q": "5", "truncate": "false"}, 400, "truncate must be true or false, not 'false'"),
        ({"q": "5", "banned_sequences": [[5] * 1001]}, 413, "1,000 items"),
        ({"q": ["5"] * 9}, 413, "limit is 8"),
        ({"q": "5 " * 1501}, 413, "limit is 3,000"),
        ({"q": "5 " * 1100}, 413, "1024 tokens"),
        ({"q": "5" * 30_000}, 413, "20,480 bytes"),
        ([b"q=5"] * 8000, 413, "20,480 bytes"),  # in chunks, with no stated length
        (b'{"q": ', 400, "not valid JSON"),
        (b"[" * 9000, 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"q=%ff", 400, "UTF-8"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(small, body, status, cause):
    found, answer = small[1].ask("/translate", [b"".join(body)] if isinstance(body, list) else body)
    assert found == status and cause in answer["error"]


@pytest.mark.parametrize("value", [None, True, -1, 1.5, 1e400, 10**30, "", "x", [], [[]], [None], ["x"], {}, {"x": 1}])
def test_no_value_of_any_field_is_a_server_error(checkpoints, value):
    from engine.server import texts

    ours = [*texts._KEYS, "required", "target_prefix"]
    protocols = {
        "/translate": ("q", [*ours, "q", "source", "target", "format", "alternatives", "api_key"]),
        "/v1/completions": (
            "prompt",
            [*ours, "n", "best_of", "stop", "echo", "logprobs", "max_tokens", "chat", "task"],
        ),
    }
    with serving(Translator.load(checkpoints("t5")), {"max_len": 3, "B": 2}) as server:
        statuses = {
            (path, key): server.ask(path, {name: "the cat", key: value})[0]
            for path, (name, keys) in protocols.items()
            for key in keys
        }
    assert [key for key, status in statuses.items() if status not in (200, 400)] == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"echo": True, "logprobs": 0}, "echo=true is incompatible with logprobs"),
        ({"echo": "yes"}, "echo must be true or false, not 'yes'"),
        ({"stream": "no"}, "stream must be true or false, not 'no'"),
        ({"n": 3, "best_of": 2}, "best_of=2 must not be less than n=3"),
        ({"stop": ["\ud800"]}, "stop is not valid Unicode"),
    ],
)
def test_invalid_completion_request_names_its_cause(small, fields, expected):
    status, answer = small[1].ask("/v1/completions", {"prompt": "5", **fields})
    assert status == 400
    assert expected in answer["error"]["message"]


def test_low_limits_keep_defaults_valid_and_messages_readable():
    with serving(random_translator("transformer"), {"B": 1}, max_B=1, max_output=8) as server:
        assert server.ask("/v1/completions", {"prompt": "5"})[0] == 200
        assert server.ask("/translate", {"q": "5", "alternatives": 1})[1]["error"] == "alternatives must be 0, not 1"


@pytest.mark.parametrize(
    "options",
    [
        {"glossary": {"hi": "\ud800"}},
        {"glossary": {"\ud800": "hi"}},
        {"source_prefix": "\ud800"},
        {"source_lang": "\ud800"},
        {"target_lang": "\udfff"},
        {"target_prefix": ["\ud800"]},
        {"required": [["\ud800"]]},
        {"allowed": ["\ud800"]},
        {"hotwords": ["\ud800"]},
        {"banned_tokens": ["\ud800"]},
    ],
    ids=ascii,
)
def test_lone_surrogate_in_a_text_option_is_rejected(checkpoints, options):
    with pytest.raises(WidebeamError, match="not valid Unicode"):
        Translator.load(checkpoints("marian")).translate(["hi"], **options)


def test_lone_surrogate_in_a_glossary_gives_400(checkpoints):
    with serving(Translator.load(checkpoints("t5"))) as server:
        assert server.ask("/translate", {"q": "hi", "glossary": {"hi": "\ud800"}})[0] == 400


@pytest.fixture
def short_header_timeout(monkeypatch):
    monkeypatch.setattr("engine.server.connections.HEADER_TIMEOUT_SECONDS", 0.5)


def is_closed_after_sending(client, data):
    """Send `data`, and discard whatever the server has sent."""
    try:
        client.sendall(data)
        return bool(select.select([client], [], [], 0)[0]) and not client.recv(65536)
    except ConnectionError:
        return True


HEALTH_HEADERS = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(
    ("initial", "repeated"),
    [
        pytest.param(b"", b"", id="idle"),
        pytest.param(HEALTH_HEADERS, b"", id="unfinished headers"),
        pytest.param(HEALTH_HEADERS + b"X-Slow: ", b"a", id="slow headers"),
        pytest.param(HEALTH_HEADERS + b"\r\n" + HEALTH_HEADERS + b"X-Slow: ", b"a", id="slow second request"),
        pytest.param(b"POST /none HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n", b"a", id="slow body"),
    ],
)
def test_connection_without_a_request_is_closed(small, short_header_timeout, initial, repeated):
    with socket.create_connection(("127.0.0.1", small[1].port)) as client:
        client.sendall(initial)
        wait_until(lambda: is_closed_after_sending(client, repeated))
    assert small[1].ask("/health", method="GET")[0] == 200


def test_header_timeout_spares_a_request_in_progress(short_header_timeout):
    translator, term = random_translator("transformer", workers=1), Endless()
    with serving(translator, {"terms": [term]}) as server:
        slow = server.begin("/translate", {"q": "23", "max_len": 1000})
        wait_until(lambda: running(translator) == 1)
        with socket.create_connection(("127.0.0.1", server.port)) as later:  # its timer fires after that of `slow`
            wait_until(lambda: is_closed_after_sending(later, b""))
        term.over.set()
        assert answer_on(slow)[0] == 200


def test_a_body_that_never_comes_and_a_foreign_host_name_are_refused(small, monkeypatch):
    monkeypatch.setattr(bodies, "PATIENCE", 0.05)
    assert small[1].ask("/translate", **{"Content-Length": "10"})[0] == 408
    assert {small[1].ask("/translate", {"q": "5"}, Host=host)[0] for host in ("pages.example", "[")} == {403}
    assert small[1].ask("/health", method="GET", Host="localhost:1") == (200, {"status": "ok"})


class Endless(Term):
    """Slows down each sentence whose source starts with 23, and lets it end only once it is told to."""

    state_size, max_gain = 1, 0

    def __init__(self):
        self.over = threading.Event()

    def start(self, request):
        return [request.source[0] == 23]

    def apply(self, scores, beam):
        if beam.state.any() and not self.over.wait(0.1):
            scores[:, :, 2].masked_fill_(beam.state[:, :, 0] == 1, -1e9)


def running(translator):
    return sum(worker.unfinished_count for worker in translator.engine.worker_pool.workers)


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place():
    translator, term = random_translator("transformer", workers=1), Endless()
    with serving(translator, {"terms": [term]}, max_requests=2) as server:
        leaving, staying = (server.begin("/translate", {"q": "23", "max_len": 1000}) for _ in range(2))
        wait_until(lambda: running(translator) == 2)
        assert server.ask("/translate", {"q": "5"})[0] == 429 and server.ask("/health", method="GET")[0] == 200
        leaving.close()
        wait_until(lambda: running(translator) == server.metric("widebeam_requests_under_way") == 1)
        assert server.ask("/translate", {"q": "5"})[0] == 200
        term.over.set()
        assert answer_on(staying)[0] == 200


@pytest.mark.parametrize("short", [{}, {"B": 2}], ids=["no free slot", "other settings"])
def test_a_short_request_overtakes_a_long_one(short):
    translator, term = random_translator("transformer", workers=1, batch_size=2), Endless()
    expected = translator.translate(["5 6"], **short)[0].text
    with serving(translator, {"terms": [term]}) as server:
        long = server.begin("/translate", {"q": ["23"] * 5, "max_len": 1000})
        wait_until(lambda: running(translator) == 2)
        assert server.ask("/translate", {"q": "5 6", **short})[1]["translatedText"] == expected
        assert running(translator) == 2 and server.metric("widebeam_requests_under_way") == 1
        long.close()


def test_varied_settings_leave_only_a_few_sets_of_buffers(small):
    translator, server = small
    for number in range(12):
        assert server.ask("/translate", {"q": "5", "repetition_penalty": 1.1 + number, "max_len": 3})[0] == 200
    assert max(len(worker._cached_batches) for worker in translator.engine.worker_pool.workers) <= 4


def test_a_failure_is_answered_and_logged_without_the_users_text(caplog):
    with serving(random_translator("transformer")) as server:
        assert server.ask("/translate", {"q": "confidential"})[0] == 500  # this tokeniser reads only numbers
        assert server.ask("/translate", {"q": "5"})[0] == 200
    assert "ValueError" in caplog.text and "confidential" not in caplog.text


def test_the_command_refuses_an_open_address_without_a_key_and_a_port_in_use(cli, small, toy, monkeypatch):
    monkeypatch.delenv("WIDEBEAM_API_KEY", raising=False)
    assert "needs a key" in cli("serve", f"checkpoint={toy}", "host=0.0.0.0").err
    assert "cannot listen" in cli("serve", f"checkpoint={toy}", f"port={small[1].port}").err
    assert "from 1 to 16" in cli("serve", f"checkpoint={toy}", "port=0", "beam.B=17").err


def test_the_command_logs_no_text_and_finishes_its_requests_on_sigterm(toy, toy_text, tmp_path):
    arguments, keyed = command("serve", f"checkpoint={toy}", "port=0"), os.environ | {"WIDEBEAM_API_KEY": "sesame"}
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=keyed, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            server = Running(
                int(re.fullmatch(r"Serving model on http://127.0.0.1:(\d+)\n", process.stdout.readline())[1])
            )
            key = {"Authorization": "Bearer sesame"}
            assert server.ask("/metrics", method="GET")[0] == 403
            assert server.ask('/translate?q=private&required=["%E6%9D%B1"]', **key)[1]["flags"][-1] == "missing_term"
            slow = server.begin("/translate", {"q": toy_text[0][:100], "B": 16, "min_len": 60}, **key)
            wait_until(lambda: "under_way 1" in server.ask("/metrics", method="GET", **key)[1])
            process.send_signal(signal.SIGTERM)
            status, answer = answer_on(slow)
            assert (status, len(answer["translatedText"])) == (200, 100)
            assert (process.stdout.read(), process.wait(60), list(tmp_path.iterdir())) == ("", 0, [])
        finally:
            process.kill()
