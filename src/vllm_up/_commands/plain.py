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
            # No other option counts, however wrong it is.
            own = tuple(option for option in given if option[0] == _FLAG)
            options = read_options(own, {_VARIABLE: env.get(_VARIABLE, "")})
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


def _read(line: Invocation, options: Options, env: Mapping[str, str]) -> Request:
    try:
        return read_request(line.args, options, env)
    except ConfigError:
        # vLLM may read it after all.
        return Request(options, env, tuple(scan(line.args)), args=line.args)
