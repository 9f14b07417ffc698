"""The launcher's status in Prometheus' text format. docs/monitoring.md lists the metrics."""

from collections.abc import Iterator, Mapping

from vllm_up._serve.status import MODES, LastEnd, Status, status_as_json

_STATES = ("starting", "ready", "failed", "stopped")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def metrics_text(status: Status) -> str:
    return "".join(f"{line}\n" for metric in _metrics(status) for line in metric)


def _metrics(status: Status) -> Iterator[list[str]]:
    shown = status_as_json(status)
    about = _labels(version=status.version, vllm_version=status.vllm_version, model=status.model)
    yield _metric("info", "Always 1.", {about: 1})
    modes = {mode: int(mode == status.mode) for mode in MODES}
    yield _metric("mode", "1 for the launcher's mode.", _by("mode", modes))
    states = {state: int(state == status.state) for state in _STATES}
    yield _metric("state", "1 for the launcher's state.", _by("state", states))
    yield _metric("phase", "1 for the present phase.", _by("phase", {status.phase: 1}))
    for name, meaning, value in (
        ("attempt", "The number of the present attempt.", status.attempt),
        ("changes", "Changes made to the line.", len(status.changes)),
        ("elapsed_seconds", "Time since the launcher began.", shown["elapsed_s"]),
        ("phase_seconds", "Time in the present phase.", shown["phase_elapsed_s"]),
        ("downloaded_bytes", "Of the model, while it downloads.", status.downloaded_bytes),
    ):
        yield _metric(name, meaning, {"": value or 0})
    context = {"asked": status.asked_tokens, "served": status.context_tokens}
    yield _metric("context_tokens", "The context, once the server is ready.", _by("kind", context))
    yield _metric("cache_tokens", "What one engine's KV cache holds.", {"": status.cache_tokens})
    losses = _by("setting", dict.fromkeys(status.losses, 1))
    yield _metric("loss", "1 for each setting that costs the user something.", losses)
    undone = _by("action", dict.fromkeys((each.action for each in status.not_done), 1))
    yield _metric("not_done", "1 for each thing that --up-observe has kept it from.", undone)
    yield _metric("restarts_total", "Restarts in place.", _by("cause", status.restarts))
    yield _metric("hangs_total", "Suspected hangs.", _by("cause", status.hangs))
    meaning = "When a server last died, under this launcher or one before it."
    yield _metric("last_death_timestamp_seconds", meaning, _when(status.last_death))
    meaning = "When a launcher last gave up a start."
    yield _metric("last_failed_start_timestamp_seconds", meaning, _when(status.last_failed_start))


def _metric(name: str, meaning: str, samples: Mapping[str, float | None]) -> list[str]:
    """One that is not known has no sample."""
    name, kind = f"vllm_up_{name}", "counter" if name.endswith("_total") else "gauge"
    lines = [f"{name}{labels} {value}" for labels, value in samples.items() if value is not None]
    return [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}", *lines]


def _by(label: str, values: Mapping[str, float | None]) -> dict[str, float | None]:
    return {_labels(**{label: text}): value for text, value in values.items()}


def _when(end: LastEnd | None) -> dict[str, float | None]:
    return _by("cause", {end.cause: end.at} if end else {})


def _labels(**texts: str | None) -> str:
    pairs = (f'{name}="{(text or "").translate(_ESCAPES)}"' for name, text in texts.items())
    return "{" + ",".join(pairs) + "}"
