"""The address that the line has vLLM listen on."""

from dataclasses import dataclass
from pathlib import Path

from vllm_up._request.request import Request


@dataclass(frozen=True)
class Endpoint:
    host: str = ""
    port: int = 0
    uds: str | None = None
    # "http", "https", or "opaque" where all that we can see is that it accepts connections.
    protocol: str = "http"

    def __str__(self) -> str:
        if self.uds:
            return f"unix:{self.uds}"
        host = f"[{self.host}]" if ":" in self.host else self.host or "0.0.0.0"
        return f"{host}:{self.port}"


def read_endpoint(request: Request) -> Endpoint | None:
    """Where vLLM will serve. None if that is on no address that we can know."""
    if request.is_headless or not request.is_server:
        return None
    protocol = "https" if request.text("--ssl-certfile") else "http"
    if request.switch("--grpc") or request.text("--ssl-cert-reqs") == "2":
        protocol = "opaque"
    if uds := request.text("--uds"):
        return Endpoint(uds=str(Path(uds).absolute()), protocol=protocol)
    if request.port is None:
        return None
    return Endpoint(request.text("--host") or "", request.port, protocol=protocol)
