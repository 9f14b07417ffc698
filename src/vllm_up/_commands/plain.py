"""What goes before plain vLLM under VLLMUP_DISABLE=1. Nothing here may keep it from running."""

from collections.abc import Mapping

from vllm_up._errors import ConfigError, LauncherError
from vllm_up._request.grammar import scan
from vllm_up._request.invocation import Invocation
from vllm_up._request.options import GivenOptions, Options, read_options
from vllm_up._request.request import Request, read_endpoint, read_request
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import DISABLED, HANDED_OVER, StatusFile, status_address
from vllm_up._threads import contained, report_faults_to

_FLAG, _VARIABLE = "--up-status-port", "VLLMUP_STATUS_PORT"


def names_status_port(given: GivenOptions, env: Mapping[str, str]) -> bool:
    return _FLAG in dict(given) or bool(env.get(_VARIABLE))


def script_variables(
    text: str, given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> dict[str, str] | None:
    """What a `vllm serve` in this shell text has to be told. None if it needs no launcher at all.

    It needs one to open a status port, and to take out options that vLLM would refuse.
    """
    try:
        port = _read_status_port(given, env).status_port
    except LauncherError as error:
        reporter.warn(f"{error}; vLLM runs without a status port")
        port = None
    if port or any(word in text for word in ("--up-", "--up_", _VARIABLE)):
        return {_VARIABLE: str(port or "")}
    return None


def step_aside(
    line: Invocation, given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> None:
    """Sees to it that whoever asks the launcher about vLLM still gets an answer."""
    report_faults_to(reporter.warn)
    with contained("telling systemd"):
        if env.get("NOTIFY_SOCKET"):
            from vllm_up._serve.systemd import Notifier

            Notifier(env).step_aside()
    with contained("the status"):
        address, about = None, {}
        try:
            options = _read_status_port(given, env)
            if options.status_port:
                request = _read(line, options, env)
                model = reporter.hiding(request.secrets).masked(request.model)
                about = {"model": model, "endpoint": read_endpoint(request)}
                address = status_address(request)
        except LauncherError as error:
            reporter.warn(f"{error}; vLLM runs without a status port")
        status = StatusFile(env)
        status.update(state="ready", phase=HANDED_OVER, mode=DISABLED, **about)
        if address:
            from vllm_up._serve.beside import Job, start_beside

            start_beside(Job(*address, status.current, reporter.as_json))
    reporter.outputs.stderr.flush()


def _read_status_port(given: GivenOptions, env: Mapping[str, str]) -> Options:
    """No other option counts, however wrong it is."""
    own = tuple(option for option in given if option[0] == _FLAG)
    return read_options(own, {_VARIABLE: env.get(_VARIABLE, "")})


def _read(line: Invocation, options: Options, env: Mapping[str, str]) -> Request:
    try:
        return read_request(line.args, options, env)
    except ConfigError:
        # vLLM may read it after all.
        return Request(options, env, tuple(scan(line.args)), args=line.args)
