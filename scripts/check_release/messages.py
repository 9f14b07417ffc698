"""Runs each message in a wheel through the launcher's scanner."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from vllm_up._logs import markers, scan
from vllm_up._logs.causes import RULES, SYMPTOMS
from vllm_up._logs.markers import Marker, Phase
from vllm_up._logs.reader import LogReader
from vllm_up._logs.scan import Hit, Rule, Scanner, T
from vllm_up._logs.signature import Signature, VllmMessage, Weight

from .render import Message, messages_in
from .subject import Finding, Findings, Subject, unless
from .wheel import Wheel

_Match = tuple[Message, Hit[VllmMessage]]

_QUIET = ("info", "warning")
_MAX_QUOTE_CHARS = 160
_LOGS = re.compile(r"logger\.(?:info|warning|error|exception|critical|fatal)|desc=")
# A shorter pair of words, such as `is not`, is in nearly every file.
_LEAST_PAIR_CHARS = 12
# What a healthy start puts before the words that open a phase.
_LEAD_IN = re.compile(
    r"(?:(?:Multi-thread l|L)oading \w+ (?=checkpoint)|Engine \d+:|Encoder|GPU|cuda|rocm|cpu|\d+) ?"
)
# What the expression behind a figure must speak of, so that two figures cannot change places.
_FIGURE_SOURCES = {
    "available_gib": r"avail|kv_cache",
    "batched_tokens": r"batched_tokens",
    "current_free_gib": r"^(?!.*init).*free",
    "estimated_max_len": r"estimated",
    "fitted_len": r"fit|final|max_model_len",
    "free_gib": r"free|avail",
    "free_mib": r"free",
    "heads": r"heads",
    "initial_free_gib": r"init",
    "kv_blocks": r"gpu_blocks|num_blocks",
    "kv_tokens": r"tokens|max_seq_len",
    "mamba_slots": r"blocks",
    "max_model_len": r"max_model_len|original|max_len",
    "max_num_seqs": r"num_reqs|num_seqs",
    "model_limit": r"derived",
    "needed_gib": r"need|request",
    "required_mib": r"required",
    "tensor_parallel_size": r"tensor_parallel_size|world_size|tp_size",
    "total_gib": r"total",
    "utilization": r"util",
    "weights_gib": r"memory",
}

_SIGNATURES = {
    wording: (row.cause, signature)
    for row in reversed(SYMPTOMS)
    for signature in row.signatures
    for wording in signature.vllm_messages
}


def read_messages(wheel: Wheel, paths: Iterable[str]) -> list[Message]:
    """All but those for debugging, which no usual log holds."""
    found = (message for path in paths for message in messages_in(path, wheel.tree(path)))
    return [message for message in found if message.level != "debug"]


def check_messages(subject: Subject) -> Findings:
    messages, matches = _read_and_match(subject)
    for wording, (cause, _sign) in _SIGNATURES.items():
        found = matches[wording]
        yield from _check_wording(subject, cause, wording, found, messages)
        if found and not subject.is_among(wording.releases):
            seen = _quote(found[0][0])
            yield f"{cause}: listed for {wording.releases.text} only, but here: {seen}"
    for wording, meaning in markers.VLLM_MESSAGES.items():
        name = meaning.name.lower() + (" phase" if isinstance(meaning, Phase) else " mark")
        yield from _check_wording(subject, name, wording, matches[wording], messages)
        yield from _check_strays(name, meaning, matches[wording])
    yield from _check_healthy_lines(messages)


def _read_and_match(subject: Subject) -> tuple[list[Message], dict[VllmMessage, list[_Match]]]:
    """The wheel's messages, and those that match each pattern.

    Parsing takes the time, so a file that logs nothing is parsed only if it may fill a gap.
    """
    wheel = subject.wheel
    logging = [path for path, text in wheel.files.items() if _LOGS.search(text)]
    messages = read_messages(wheel, logging)
    matches = _match(messages)
    gaps = [
        _words(wording)
        for wording in (*_SIGNATURES, *markers.VLLM_MESSAGES)
        if subject.is_among(wording.releases) and not matches[wording]
    ]
    rest = {path: wheel.text(path).lower() for path in sorted(wheel.files.keys() - set(logging))}
    likely = [path for path, text in rest.items() if any(_may_say(text, gap) for gap in gaps)]
    more = read_messages(wheel, likely)
    for wording, found in _match(more).items():
        matches[wording] += found
    return messages + more, matches


def _may_say(text: str, words: Sequence[str]) -> bool:
    """Whether a source has two of the words as a sentence would, side by side."""
    pairs = [f"{first} {second}" for first, second in itertools.pairwise(words)]
    telling = [pair for pair in pairs if len(pair) >= _LEAST_PAIR_CHARS] or pairs or words
    return any(pair in text for pair in telling)


def _scanner(rules: Sequence[Rule[T]]) -> Callable[[str], list[Hit[T]]]:
    """Scans a text as a log of its own. Few texts hold any rule's first words."""
    leads = [(rule, scan._lead(rule.pattern)) for rule in rules]

    def hits(text: str) -> list[Hit[T]]:
        data = text.encode(errors="replace") + b"\n"
        squeezed = scan._squeeze(data).replace(b"\n", b"")
        likely = [rule for rule, lead in leads if lead in squeezed]
        return list(Scanner(likely).feed(data)) if likely else []

    return hits


def _match(messages: Sequence[Message]) -> dict[VllmMessage, list[_Match]]:
    by_value = defaultdict(list)
    for wording in (*_SIGNATURES, *markers.VLLM_MESSAGES):
        by_value[wording.value].append(Rule(wording.pattern, wording))
    matches = defaultdict(list)
    for value, rules in by_value.items():
        hits = _scanner(rules)
        for message in messages:
            if message.numbers or not value:
                for hit in hits(message.with_values(value) if value else message.text):
                    if _counts_at(hit.meaning, message.level):
                        matches[hit.meaning].append((message, hit))
    return matches


def _counts_at(wording: VllmMessage, level: str) -> bool:
    """Whether the reader heeds it at this level: at WARNING or below, no trouble but a hint."""
    if wording in _SIGNATURES:
        return _SIGNATURES[wording][1].weight is Weight.HINT or level not in _QUIET
    if markers.VLLM_MESSAGES[wording] in (Marker.FATAL, Marker.FINAL_ERROR):
        return level not in _QUIET
    return level != "raise"


def _check_wording(
    subject: Subject,
    name: str,
    wording: VllmMessage,
    found: list[_Match],
    messages: Sequence[Message],
) -> Findings:
    if not subject.is_among(wording.releases):
        return
    if not found:
        yield f"{name}: no message matches `{_shorten(wording.pattern)}`" + _near(wording, messages)
        return
    yield None
    for figure in re.findall(r"\(\?P<(\w+)>", wording.pattern):
        if subject.is_among(wording.figures.get(figure, "all")):
            yield _check_figure(name, figure, found)


def _check_figure(name: str, figure: str, found: list[_Match]) -> Finding:
    having = [match for match in found if figure in match[1].figures]
    if not having:
        return f"{name}: {figure} is no longer read from {_quote(found[0][0])}"
    if any(_is_traced(figure, *match) for match in having):
        return None
    message, hit = having[0]
    source = _source(figure, message, hit)
    return f"{name}: {figure} is read from `{source}`, in {_quote(message)}"


def _source(figure: str, message: Message, hit: Hit[VllmMessage]) -> str:
    value = hit.figures[figure]
    return dict(message.numbers).get(value, f"{value:g}")


def _is_traced(figure: str, message: Message, hit: Hit[VllmMessage]) -> bool:
    return bool(re.search(_FIGURE_SOURCES.get(figure, ""), _source(figure, message, hit)))


def _check_strays(name: str, meaning: Marker | Phase, found: list[_Match]) -> Findings:
    """Finds a pattern inside another line, where ignoring case and spaces may put it."""
    for message, hit in found:
        if message.level not in _QUIET:
            continue
        if isinstance(meaning, Phase) and not _opens(message.text, hit.meaning.pattern):
            yield f"{name}: also taken from {_quote(message)}"
        for figure in hit.figures:
            if not _is_traced(figure, message, hit):
                yield f"{name}: {figure} is also taken from {_quote(message)}"


def _opens(text: str, pattern: str) -> bool:
    first_word = re.split(r"[ (]", pattern)[0].lower()
    lead_in = _LEAD_IN.match(text)
    starts = (text, text[lead_in.end() :] if lead_in else "")
    return any(start.lower().startswith(first_word) for start in starts)


def _check_healthy_lines(messages: Sequence[Message]) -> Findings:
    """An INFO line must be no signature even without its level, which a pasted log may lack."""
    hits = _scanner([rule for rule in RULES if isinstance(rule.meaning, Signature)])
    mistaken = []
    for message in messages:
        if message.level in _QUIET:
            prefix = "WARNING 01-01 00:00:00 " if message.level == "warning" else ""
            reader = LogReader()
            for hit in hits(prefix + message.text.replace("\n", f"\n{prefix}")):
                reader.take(hit)
            mistaken += [
                f"{cause}: a line of level {message.level} is taken for it: {_quote(message)}"
                for seen in reader.summary.matches
                if not (seen.signature.weight is Weight.HINT and seen.signature.vllm_messages)
                for cause in _causes_of(seen.signature)
            ][:1]
    yield from mistaken
    yield unless(messages, "the wheel holds no message at all")


def _causes_of(signature: Signature) -> Iterator[str]:
    return (row.cause for row in SYMPTOMS if signature in row.signatures)


def _near(wording: VllmMessage, messages: Sequence[Message]) -> str:
    """The message that shares most of the pattern's words, if it shares most of them."""
    words = {word for word in _words(wording) if len(word) > 2}

    def likeness(message: Message) -> tuple[int, int]:
        text = message.text.lower()
        return sum(word in text for word in words), -len(text)

    best = max(messages, key=likeness, default=None)
    return f"; nearest is {_quote(best)}" if best and 2 * likeness(best)[0] > len(words) else ""


def _words(wording: VllmMessage) -> list[str]:
    plain = re.sub(r"\(\?P<\w+>|\\\w", " ", wording.pattern).lower()
    return re.findall(r"[a-z_]+", plain)


def _shorten(pattern: str) -> str:
    """A pattern up to its first figure."""
    head, group, _rest = pattern.partition("(?P<")
    return head.removesuffix("(?:") + "..." if group else head


def _quote(message: Message) -> str:
    return f"{message.text[:_MAX_QUOTE_CHARS]!r} ({message.level}, {message.place})"
