"""Reads the line, the machine and the model that `plan` is asked about."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_up._commands.launcher import Context
from vllm_up._commands.plan.container import Container, find_run_line, read_container
from vllm_up._containers.client import find_client
from vllm_up._engine.features import MAY_BE_MENDED, NEWEST_RELEASE
from vllm_up._engine.locate import past_shim
from vllm_up._engine.release import Engine, describe_engine
from vllm_up._errors import EngineMissingError, UsageError
from vllm_up._machine.catalogue import CARDS, find_card
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._machine.model_files import read_local
from vllm_up._machine.readings import Machine
from vllm_up._memory.forecast.hub import find_checkpoint
from vllm_up._memory.forecast.weights import ESTIMATE_NOTE, with_estimated_weights
from vllm_up._request.grammar import asks_for_help
from vllm_up._request.invocation import find_server, read_invocation, split_variables
from vllm_up._request.levers import KEEPABLE
from vllm_up._request.options import DISABLE, Options, is_disabled, read_options
from vllm_up._request.request import Request
from vllm_up._serve.observe import observe, observe_line, read_line
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Change, Situation
from vllm_up._store.snapshot import Snapshot, read_snapshot

_NEWEST = ".".join(map(str, NEWEST_RELEASE))


@dataclass(frozen=True)
class Subject:
    request: Request
    # The words that start the server, if the line spells them out.
    program: tuple[str, ...]
    container: Container | None
    reporter: Reporter
    # Why the launcher would run the line as it is, if it would.
    untouched_by: str | None = None


@dataclass(frozen=True)
class Place:
    """Where the line would run."""

    situation: Situation
    # Whether this machine's memory of earlier launches holds there.
    is_here: bool = False
    # Machines with unified memory, of which `situation` has one.
    boards: int = 1
    # What the launcher adds to a container's line.
    changes: tuple[Change, ...] = ()


def wants_help(words: Sequence[str]) -> bool:
    """Whether help is asked of `plan` or of vLLM. The `-h` of Docker or sudo names a host."""
    if asks_for_help(words[:1]):
        return True
    _variables, words = split_variables(words)
    if find_client(words) is not None:
        if (line := find_run_line(words)) is None:
            return "--help" in words
        words = line.args
    return asks_for_help(words[find_server(words) :])


def read_subject(words: Sequence[str], context: Context) -> Subject | None:
    """vLLM's own part of a line, behind variables, a wrapper or a container's words."""
    variables, words = split_variables(words)
    env, container = {**context.env, **variables}, None
    if run := find_run_line(words):
        container = read_container(run, env)
        env, words = container.env, container.command
    if at := find_server(words):
        env |= dict(word.split("=", 1) for word in words[:at] if re.match(r"\w+=", word))
    if not words or (line := read_invocation(words[at:])) is None:
        return None
    if container is None and find_client(words[:at]) is not None:
        context.reporter.warn(
            "this line is planned with this host's vLLM and files, not its container's; for a "
            "running one use `vllm-up docker exec CONTAINER vllm-up plan …`"
        )
    options = read_options(context.given, env)
    untouched_by = "--up-observe" if options.observe else None
    container = container and replace(container, is_observed=bool(options.observe))
    if is_disabled(env):
        untouched_by = f"{DISABLE}=1"
    if untouched_by:
        options = Options(keep=frozenset(KEEPABLE), reserve_bytes=0)
    args = container.with_config_on_host(line.args) if container else line.args
    request = read_line(replace(line, args=args), options, env, context.reporter)
    request = replace(request, args=line.args)
    container = container and container.asked(request)
    reporter = context.reporter.hiding(request.secrets)
    return Subject(request, line.program, container, reporter, untouched_by)


def read_model(subject: Subject) -> tuple[Checkpoint, tuple[str, ...]]:
    """The model, and a note if the size of its weights had to be estimated. Raises UnknownError."""
    request = subject.request
    if container := subject.container:
        found = find_checkpoint(container.for_hub(request), container.read_model(request))
    else:
        found = find_checkpoint(request, read_local(request))
    estimated = with_estimated_weights(found) if found.file_bytes is None else None
    return (estimated, (ESTIMATE_NOTE,)) if estimated else (found, ())


def names_file(name: str) -> bool:
    """Whether `--machine` means a file. A folder is no snapshot, so it hides no name."""
    is_there = os.path.lexists(name) and not Path(name).is_dir()
    return is_there or ("/" in name or ("." in name and find_card(name) is None))


def find_place(subject: Subject, machine: str | None) -> Place:
    place = _here(subject) if machine is None else _elsewhere(subject, machine)
    if (container := subject.container) is None:
        return place
    limited, changes = container.limited(place.situation.machine, is_host=machine is None)
    situation = replace(place.situation, machine=limited)
    return replace(place, situation=situation, is_here=False, changes=changes)


def _here(subject: Subject) -> Place:
    request, container, reporter = subject.request, subject.container, subject.reporter
    engine = Engine()
    if container:
        request, engine = _in_image(subject, container, None)
    if sys.platform != "linux":
        reporter.warn("only Linux can be measured; name a GPU or a snapshot with --machine")
        return Place(Situation(request, Machine(), engine))
    if container:
        seen = _showing(request.env, container.visible_gpus(request.env))
        return Place(replace(observe(replace(request, env=seen), engine), request=request))
    _showing(request.env, request.env.get("CUDA_VISIBLE_DEVICES"))
    try:
        situation = observe_line(past_shim(subject.program, request.env), request, reporter)
    except EngineMissingError:
        reporter.warn("vLLM was not found, so the plan is for a vLLM of unknown version")
        situation = observe(request, engine)
    return Place(situation, is_here=True)


def _showing(env: Mapping[str, str], gpus: str | None) -> dict[str, str]:
    """`env` with these GPUs visible. The probes go by this process's own, so that is set too."""
    shown = {name: text for name, text in env.items() if name != "CUDA_VISIBLE_DEVICES"}
    if gpus is not None:
        shown["CUDA_VISIBLE_DEVICES"] = gpus
    if gpus != env.get("CUDA_VISIBLE_DEVICES"):
        # Docker's numbers are those of nvidia-smi.
        shown["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    for name in filter(re.compile("VISIBLE_DEVICES|DEVICE_ORDER").search, {*os.environ, *shown}):
        os.environ.pop(name, None)
        if name in shown:
            os.environ[name] = shown[name]
    return shown


def _in_image(
    subject: Subject, container: Container, otherwise: Engine | None
) -> tuple[Request, Engine]:
    """The image's vLLM: as it answers, else as its tag says, else `otherwise` or the newest."""
    request, inside = subject.request, container.inside
    if inside and inside.engine and inside.engine.version:
        return replace(request, program=inside.program), inside.engine
    version = container.tagged_version
    engine = otherwise if otherwise and not version else _released(version or _NEWEST)
    why = container.problem or f"no vLLM was found in {container.line.image}"
    by_tag = ", by the image's tag" if version else ""
    subject.reporter.warn(f"the plan assumes vLLM {engine.version}{by_tag}: {why}")
    return request, engine


def _released(version: str) -> Engine:
    """That release as vLLM publishes it, where its files cannot be read."""
    engine = describe_engine(version, None, lambda _name: None)
    return replace(engine, may_be_mended=engine.has(MAY_BE_MENDED))


def _elsewhere(subject: Subject, name: str) -> Place:
    snapshot, boards = _read_machine(name)
    request, engine = subject.request, snapshot.engine or Engine()
    if subject.container:
        request, engine = _in_image(subject, subject.container, engine if engine.version else None)
    else:
        if engine.version is None:
            subject.reporter.warn(
                "the snapshot names no vLLM, so the plan is for one of unknown version"
            )
        # A laptop's own vLLM may be for the CPU.
        env = {key: value for key, value in request.env.items() if key != "VLLM_TARGET_DEVICE"}
        program = subject.program or snapshot.program or request.program
        request = replace(request, env={**snapshot.env, **env}, program=program)
    machine = snapshot.machine
    if chosen := request.text("--device-ids"):
        known = {str(index): gpu for index, gpu in enumerate(machine.gpus)}
        known |= {gpu.uuid: gpu for gpu in machine.gpus if gpu.uuid}
        names = [part.strip() for part in chosen.split(",")]
        if not all(part in known for part in names):
            raise UsageError(f"--device-ids names a GPU that snapshot {name!r} does not have")
        machine = replace(machine, gpus=tuple(known[part] for part in names))
    return Place(Situation(request, machine, engine), boards=boards)


def _read_machine(name: str) -> tuple[Snapshot, int]:
    """The snapshot of that name, or else idle GPUs of the catalogue with the newest vLLM."""
    if names_file(name):
        return read_snapshot(name), 1
    if (found := find_card(name)) is None:
        names = ", ".join(card.name for card in CARDS)
        raise UsageError(
            f"--machine {name!r} is no file, and none of: all, {names}, a size such as 24G, or "
            "several such as 2xl4"
        )
    card, count = found
    return Snapshot(card.machine(count), _released(_NEWEST)), count if card.available_gib else 1
