"""Where the server listens, and its limits. Nothing here needs torch or the server's libraries."""

import ipaddress
import socket
from dataclasses import dataclass
from importlib.util import find_spec

from engine.errors import WidebeamError, check_integer, missing_extra


@dataclass(frozen=True)
class ServerSettings:
    """docs/serving.md explains each."""

    host: str = "127.0.0.1"
    port: int = 5000
    api_key: str | None = None
    max_requests: int = 128
    max_body_kb: int = 1024
    max_texts: int = 256
    max_characters: int = 100_000
    max_B: int = 16
    max_output: int = 1024
    max_audio_mb: int = 25
    max_audio_minutes: int = 120

    def __post_init__(self) -> None:
        check_integer("port", self.port, 0, 65535)
        for name in (name for name in vars(self) if name.startswith("max_")):
            check_integer(name, getattr(self, name), 1)
        if self.api_key is not None and not self.api_key.strip():
            raise WidebeamError("api_key is empty")

    def bound_socket(self) -> socket.socket:
        """A socket that is bound but not yet listening.

        Binding early shows that a port is taken before the model loads.
        """
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            if self.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
                raise WidebeamError(
                    f"host={self.host} would let other machines use the server, so it needs a key: "
                    "set WIDEBEAM_API_KEY, or api_key="
                )
            bound = socket.socket(family, kind, protocol)
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise WidebeamError(f"cannot listen on host={self.host} port={self.port}: {cause}") from None
        return bound


def check_installed() -> None:
    needed = ("starlette", "uvicorn", "httptools", "python_multipart", "prometheus_client", "py3langid")
    if missing := [name for name in needed if find_spec(name) is None]:
        raise missing_extra("serving", " and ".join(missing), "serve")
