"""A real server on the loopback interface, in this process."""

import json
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection

from engine.server import app
from engine.server.settings import ServerSettings


class Running:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def begin(self, path, body=None, method="POST", **headers):
        """A connection on which the request has been sent."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
        connection.request(method, path, body, headers)
        return connection

    def ask(self, *arguments, **options):
        return answer_on(self.begin(*arguments, **options))

    def metric(self, name):
        lines = self.ask("/metrics", method="GET")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def answer_on(connection):
    """The status, and the body."""
    response = connection.getresponse()
    text, is_json = response.read().decode(), "json" in response.getheader("content-type", "")
    connection.close()
    return response.status, json.loads(text) if is_json else text


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(model, defaults=None, **limits):
    settings = ServerSettings(port=0, **limits)
    with settings.bound_socket() as bound:
        bound.listen()
        server = app.server_for(app.create(model, "tiny", defaults or {}, settings), settings)
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        try:
            yield Running(bound.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
