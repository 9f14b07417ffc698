"""Writes the lists in docs/causes.md from the launcher's tables, so that the two cannot differ."""

import argparse
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vllm_up._engine.features import Releases
from vllm_up._errors import EXIT_NO_FIT
from vllm_up._logs.causes import symptoms_of
from vllm_up._logs.components import COMPONENTS
from vllm_up._logs.named_switches import NAMED_SWITCHES, NamedSwitch
from vllm_up._logs.origins import BROAD_ORIGINS, SURE_ORIGINS
from vllm_up._policy.remedies.kernels import take_named_switch
from vllm_up._policy.responses import RESPONSES, Remedy, Response
from vllm_up._request.levers import PERMISSIONS
from vllm_up._situation import Cause

PAGE = Path(__file__).parents[1] / "docs/causes.md"
BEGIN, END = "<!-- scripts/write-causes writes from here -->", "<!-- to here -->"

_REMEDIES_INTRO = """\
After each failed attempt the launcher takes the first remedy in the cause's list that applies.
[Choosing a remedy](#choosing-a-remedy) has the rules. When none is left it gives up, with the exit
code that is named here."""

# What the launcher sees for itself, and no signature in a log.
_SEEN_BY_LAUNCHER = {
    Cause.CONTEXT_MISMATCH: "[the context's check](how-it-works.md#the-context-that-clients-get)",
    Cause.SPARE_CACHE: "[`--up-requests`](mending.md#the-cache-for-a-number-of-requests)",
    Cause.FORKING: "[a failure after a fork](speed.md#import-once-and-fork)",
    Cause.KEPT_CODE: "[a failure with kept code](speed.md#compiled-code-is-kept)",
    Cause.HANG: "[the watchdog](serving.md#the-watchdog), a [stalled autotuner](#hangs)",
    Cause.HOST_OOM: "the memory guard, or SIGKILL with [a sign of it](how-it-works.md#kills)",
    Cause.KILLED: "[a signal from outside](how-it-works.md#kills)",
    Cause.KV_TOO_SMALL: "a length that `auto` chose below the minimum",
    Cause.NODE_LOST: "[a closed connection](clusters.md#more-than-one-machine)",
    Cause.OTHER: "any failure that nothing else names",
    Cause.P2P: "[a hang](#hangs)",
    Cause.PORT_IN_USE: "the launcher's check before the start",
    Cause.SHM: "SIGBUS",
}


class PageError(Exception):
    """The page cannot be written until a person has added something."""


def rewrite(page: str, responses: Mapping[Cause, Response] = RESPONSES) -> str:
    head, begin, rest = page.partition(BEGIN)
    _old, end, tail = rest.partition(END)
    if not begin or not end:
        raise PageError(f"the page needs the lines {BEGIN} and {END}")
    signatures = _table(
        ("Cause", "Means", "Releases with a message", "Also recognised from"),
        ((f"`{c}`", _capital(c.summary), _releases(c), _sources(c)) for c in responses),
    )
    components = _table(
        ("Component", "Is", "Turned off by"),
        (
            (f"`{c.name}`", _capital(c.title), ", else ".join(f"`{s.typed}`" for s in c.switches))
            for c in COMPONENTS
        ),
    )
    named = _table(
        ("Setting", "Value"),
        ((f"`{it.setting}`", _named_value(it)) for it in NAMED_SWITCHES),
    )
    tables = {"Causes": signatures, "Remedies": _remedies(responses), "Components": components}
    tables["Switches that an error names"] = named
    sections = "".join(f"## {title}\n\n{table}\n\n" for title, table in tables.items())
    return f"{head}{BEGIN}\n\n{sections}{END}{tail}"


def _named_value(switch: NamedSwitch) -> str:
    if not switch.values:
        return "-"
    value = switch.value or switch.values
    return f"`{value}`" if value.isalnum() else "The error's"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _releases(cause: Cause) -> str:
    spans = [
        wording.releases
        for signature in symptoms_of(cause).signatures
        for wording in signature.vllm_messages
    ]
    return _extent(spans) if spans else "-"


def _sources(cause: Cause) -> str:
    row = symptoms_of(cause)
    sources = [source for signature in row.signatures for source in signature.source.split(", ")]
    printers = ", ".join(dict.fromkeys(filter(None, sources)))
    has_origin = any(origin.cause == cause for origin in (*SURE_ORIGINS, *BROAD_ORIGINS))
    place = "where it was raised" if has_origin or row.raised_in else ""
    return "; ".join(filter(None, [printers, place, _SEEN_BY_LAUNCHER.get(cause)])) or "-"


def _remedies(responses: Mapping[Cause, Response]) -> str:
    """A list for each cause that has remedies, and one table of those that have none."""
    steps = {cause: _steps(response) for cause, response in responses.items()}
    parts = [_REMEDIES_INTRO]
    for cause in filter(steps.get, steps):
        summary = (
            f"{_capital(cause.summary)}. Exit code if none helps: {_exit_code(responses[cause])}."
        )
        numbered = (f"{number}. {step}" for number, step in enumerate(steps[cause], 1))
        parts += [f"### `{cause}`", summary, "\n".join(numbered)]
    rows = ((f"`{c}`", _exit_code(responses[c])) for c in responses if not steps[c])
    return "\n\n".join([*parts, "### Causes with no remedy", _table(("Cause", "Exit code"), rows)])


def _steps(response: Response) -> list[str]:
    named = [take_named_switch] if response.may_name_cure else []
    return [
        *map(_describe, [*named, *response.remedies]),
        *(f"{_describe(remedy)} *(Last resort.)*" for remedy in response.last_resorts),
    ]


def _describe(remedy: Remedy) -> str:
    if not (text := remedy.__doc__):
        raise PageError(f"say what {remedy.__name__} does, in the docstring of its function")
    needs_permission = text.startswith(tuple(f"`{name}`" for name in PERMISSIONS))
    return f"With [permission](#what-needs-permission), {text}" if needs_permission else text


def _extent(several: Iterable[Releases]) -> str:
    """From the first to the last of all these releases, in their own notation."""
    firsts, lasts = zip(*(span for releases in several for span in releases.spans), strict=True)
    ends = min(firsts), max(lasts, key=lambda end: (*end, math.inf))
    first, last = (".".join(map(str, end)) for end in ends)
    if not last:
        return f"{first}+" if first else "all"
    return last if first == last else f"{first}-{last}" if first else f"to {last}"


def _exit_code(response: Response) -> str:
    code = str(response.exit_code or "vLLM's own")
    return f"{code}, or {EXIT_NO_FIT} if a later start may work" if response.passing else code


def _capital(text: str) -> str:
    return text if text.startswith("vLLM") else text[0].upper() + text[1:]


def main() -> int:
    argparse.ArgumentParser(prog="scripts/write-causes", description=__doc__).parse_args()
    try:
        PAGE.write_text(rewrite(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    except (PageError, OSError) as error:
        print(f"write-causes: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
