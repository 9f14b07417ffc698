"""Reads the hits of one start into its summary, and decides which error belongs to its failure."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from vllm_up._engine.features import STALE_REQUEST_GAUGES, parse_release
from vllm_up._logs import markers
from vllm_up._logs.log import SURE_STALL, Frame, LogSummary, Match, Meaning
from vllm_up._logs.markers import Marker, Phase
from vllm_up._logs.scan import Hit
from vllm_up._logs.settings import read_settings
from vllm_up._logs.signature import Signature, Weight
from vllm_up._logs.traceback import CRASH, MAX_PLACES, Place, Raised, read_error, read_place
from vllm_up._situation import Detail

_MAX_MATCHES_OF_A_SIGNATURE = 16
_MAX_PROCESSES = 256
_MAX_SEGMENTS = 1024

# A long prefill gives a line or two without tokens too, so these count for less than a wait.
_STALL_SIGNS = {Marker.WAITING: 2, Marker.NO_TOKENS: 1}
# An engine that stands still logs one such line and then no more, so the time tells the rest.
_LONGEST_STEP_S = 300
# Of the API server's errors, which may quote a client, only these words are believed and kept.
_ENGINE_GONE = (
    r"(?:vllm\.[\w.]+\.)?EngineDeadError: EngineCore encountered an issue"
    r"|Engine core proc \w{1,40} died unexpectedly"
    r"|\[shutdown\] MPClient: engine core exited unexpectedly"
)
# No request is handled under these, so an error that has come up to them ends the API server.
_SERVERS_TOP = r"File \S+, line \d+, in (?:run_server\w*|serve_http|startup)$"
# A client's text may hold the same words, but not at the start of a line.
_SHUTS_DOWN = r"(?i)(?:\[shutdown\] [\w ]+: |INFO: +)?(?:shut|trigger)"
_VERSION = r"(?:\(v|version )(\d{1,4}\.\d{1,4}[\w.+]{0,40})"
_SEGMENT = r"/dev/shm/(nccl-\w{6})\b"
_CAUSE_NAME = r"\((\w+)\)"


class LogReader:
    """Takes the hits of one start, from all its streams, in bounded memory."""

    def __init__(self) -> None:
        self.summary = LogSummary()
        # Ranks print their tracebacks at the same time, so frames are kept by process.
        self._frames: dict[bytes, set[str]] = {}
        self._places: dict[bytes, list[Place]] = {}
        self._exception_is_root = False
        # The process of the exception in force, and whether that process has begun to chain it.
        self._raiser, self._chained = b"", False
        self._before_exception = self.summary
        self._exception_line = self._fatal_line = self._caught_line = self._chained_line = -1
        self._caught = self._has_final_error = self._is_server_ending = False
        self._stall_time = b""
        # vLLM is ending its workers, and which of them have failed of that.
        self._is_ending_workers, self._ended_workers = False, set[bytes]()

    def take(self, hit: Hit[Meaning]) -> None:
        meaning = hit.meaning
        if meaning is Marker.FRAME and self.summary.served and re.match(_SERVERS_TOP, hit.whole):
            self._is_server_ending = True
        is_evidence = self._is_evidence(hit)
        if isinstance(meaning, Signature):
            if is_evidence:
                self._see_signature(meaning, hit)
        elif isinstance(meaning, Frame):
            if is_evidence:
                self._see_frame(meaning, hit)
        elif isinstance(meaning, Detail):
            self.summary = replace(self.summary, platform=self.summary.platform | {meaning})
        else:
            self._see_figures(hit.figures)
            if isinstance(meaning, Phase):
                self._see_phase(meaning.name, hit)
            else:
                self._see_progress(meaning, hit)
                self._see_surroundings(meaning, hit)
                self._see_pace(meaning, hit)
                if is_evidence and not hit.harmless:
                    self._see_error(meaning, hit)
                elif meaning in (Marker.FATAL, Marker.CORE_GONE):
                    self._see_engine_gone(hit)

    def _is_evidence(self, hit: Hit[Meaning]) -> bool:
        """Not what a shutdown does to a process, nor what a server may have from its clients."""
        if self.summary.served:
            is_of_clients = hit.of_clients and not self._is_server_ending
            return not (self.summary.stopped or hit.harmless or is_of_clients)
        return hit.process not in self._ended_workers

    def _see_engine_gone(self, hit: Hit[Meaning]) -> None:
        summary, gone = self.summary, re.match(_ENGINE_GONE, hit.lines[0])
        if gone and summary.served and not (summary.stopped or summary.fatal):
            self.summary = replace(summary, fatal=gone[0], last_fatal=gone[0])

    def _see_figures(self, figures: Mapping[str, float]) -> None:
        known = self.summary.figures
        # Each rank gives its own, and the tightest sizes the cache.
        is_roomier = figures.get("available_gib", -math.inf) > known.get("available_gib", math.inf)
        if not figures or is_roomier:
            return
        # Once vLLM has chosen a length, it calls that its `max_model_len`.
        if "fitted_len" in known and "max_model_len" in known:
            figures = {**figures, "max_model_len": known["max_model_len"]}
        self.summary = replace(self.summary, figures={**known, **figures})

    def _see_phase(self, phase: str, hit: Hit[Meaning]) -> None:
        summary = self.summary
        # An error may speak of a phase.
        if hit.number == self._exception_line and phase in ("cache", "graphs"):
            return
        if phase == "engine":
            self._see_version(hit)
        # A late rank, or Ray's summary of repeated lines, does not take the start back.
        is_early = markers.PHASES.index(phase) <= markers.PHASES.index("profile")
        goes_back = summary.phase in markers.PHASES[markers.PHASES.index(phase) :]
        if phase == summary.phase or (goes_back and (is_early or summary.served)):
            return
        connecting = hit.lines[0] if phase == "connect" else None
        self.summary = replace(
            self.summary,
            phase=phase,
            reached=summary.reached | {phase},
            connecting=connecting,
            tuning=0,
        )
        self._go_on(hit)
        if phase == "listening" and not summary.fatal:
            self.summary = replace(self.summary, matches=(), later_frames=frozenset())

    def _see_version(self, hit: Hit[Meaning]) -> None:
        if found := re.search(_VERSION, hit.lines[-1]):
            self.summary = replace(self.summary, version=found[1])

    def _go_on(self, hit: Hit[Meaning]) -> None:
        """Marks the errors so far as outlived. Healthy starts print errors too."""
        summary = self.summary
        if summary.fatal:
            return
        outlived = {}
        others = []
        for seen in summary.matches:
            if seen.outlived or summary.came_up or seen.process in (b"", hit.process):
                outlived[seen.signature] = replace(seen, outlived=True)
            else:
                others.append(seen)
        self.summary = replace(
            summary,
            matches=(*outlived.values(), *others),
            later_frames=summary.later_frames if summary.matches else frozenset(),
            raised=None,
            frames=frozenset(),
            traceback=False,
            stall_signs=0,
        )
        self._forget_frames(hit)
        self._caught = False

    def _see_progress(self, marker: Marker, hit: Hit[Meaning]) -> None:
        summary = self.summary
        if marker in (Marker.BEGIN, Marker.PROGRESS):
            self._see_version(hit)
            self._go_on(hit)
        elif marker is Marker.CONNECTED:
            self.summary = replace(self.summary, connecting=None)
        elif marker is Marker.CAUGHT:
            self._caught = not hit.harmless
        elif marker is Marker.SHUTDOWN and summary.served and not summary.fatal:
            self._see_shutdown(hit)
        elif marker is Marker.ENDING_WORKERS:
            self._is_ending_workers = True
        elif marker is Marker.LAUNCHER_SAID and (
            cause := re.search(_CAUSE_NAME, "".join(hit.lines))
        ):
            self.summary = replace(self.summary, launcher_said=(cause[1], hit.lines[0]))
        elif marker is Marker.SEGMENT and len(summary.segments) < _MAX_SEGMENTS:
            self.summary = replace(
                self.summary, segments=summary.segments.union(re.findall(_SEGMENT, hit.lines[0]))
            )

    def _see_shutdown(self, hit: Hit[Meaning]) -> None:
        if hit.of_clients and not re.match(_SHUTS_DOWN, hit.lines[0]):
            return
        signs = self.summary.stall_signs
        if signs and _seconds_between(self._stall_time, hit.time) >= _LONGEST_STEP_S:
            signs = max(signs, SURE_STALL)
        self.summary = replace(self.summary, stopped=True, stall_signs=signs)

    def _see_surroundings(self, marker: Marker, hit: Hit[Meaning]) -> None:
        if marker is Marker.SETTINGS and not self.summary.served:
            settings, are_all = read_settings(hit.whole)
            self.summary = replace(
                self.summary,
                settings={**settings, **self.summary.settings},
                has_all_flags=self.summary.has_all_flags or are_all,
            )
        elif marker is Marker.TASKS and not self.summary.served:
            tasks = re.findall(r"'(\w{1,40})'", hit.whole.partition("tasks:")[2])
            self.summary = replace(self.summary, tasks=frozenset(tasks))
        elif marker is Marker.ON_CPU:
            self.summary = replace(self.summary, on_cpu=True)
        elif marker is Marker.ON_ARM:
            self.summary = replace(self.summary, on_arm=True)
        elif marker is Marker.CACHED_GRAPHS:
            self.summary = replace(self.summary, has_cached_graphs=True)

    def _see_pace(self, marker: Marker, hit: Hit[Meaning]) -> None:
        summary = self.summary
        if marker in _STALL_SIGNS:
            signs = summary.stall_signs + _STALL_SIGNS[marker]
            self.summary = replace(self.summary, stall_signs=signs, stall_line=hit.lines[0])
            release = parse_release(summary.version) or ()
            self._stall_time = b"" if release in STALE_REQUEST_GAUGES else hit.time
        elif marker is Marker.TOKENS:
            self._go_on(hit)
        elif marker in (Marker.TUNING, Marker.TUNED):
            steps = summary.tuning + 1 if marker is Marker.TUNING else 0
            self.summary = replace(self.summary, tuning=steps, stall_signs=0)

    def _see_error(self, marker: Marker, hit: Hit[Meaning]) -> None:
        if marker is Marker.TRACEBACK:
            self._forget_frames(hit)
            self._see_traceback()
        elif marker is Marker.FRAME:
            self._see_place(hit)
            self._see_traceback()
        elif marker is Marker.CHAINED and hit.process == self._raiser:
            self._chained = True
        elif marker is Marker.EXCEPTION:
            self._see_exception(hit)
        elif marker is Marker.INTERRUPTED and not (hit.in_source or self._has_failed_before(hit)):
            self.summary = replace(self.summary, stopped=True)
        elif marker in (Marker.FATAL, Marker.FINAL_ERROR):
            self._see_fatal(hit)
            self._has_final_error |= marker is Marker.FINAL_ERROR

    def _has_failed_before(self, hit: Hit[Meaning]) -> bool:
        summary = self.summary
        is_of_stop = self._chained or self._exception_line == hit.number
        is_named = any(it.weight >= Weight.GENERAL and not it.outlived for it in summary.matches)
        has_raised = summary.raised and summary.raised.places and not is_of_stop
        return bool(summary.fatal or is_named or has_raised)

    def _see_fatal(self, hit: Hit[Meaning]) -> None:
        line = hit.lines[0]
        if self._is_ending_workers and hit.process and line.startswith("WorkerProc"):
            self._ended_workers.add(hit.process)
            return
        self._fatal_line, self._caught = hit.number, False
        # A wrapper is an exception too, and was taken for one a moment ago.
        if self._exception_line == hit.number:
            before = self._before_exception
            self.summary = replace(self.summary, raised=before.raised, frames=before.frames)
            self._exception_is_root = False
        self.summary = replace(self.summary, fatal=self.summary.fatal or line, last_fatal=line)

    def _see_traceback(self) -> None:
        if not self.summary.traceback and not self._caught:
            self.summary = replace(self.summary, traceback=True)

    def _see_exception(self, hit: Hit[Meaning]) -> None:
        whole = "".join(hit.lines)
        line = next(filter(None, map(read_error, (hit.whole, hit.lines[0], whole))), None)
        lines_taken = (
            self._exception_line,
            self._fatal_line,
            self._caught_line,
            self._chained_line,
        )
        if not line or hit.number in lines_taken:
            return
        places = self._places.pop(hit.process, None) or self._places.pop(b"", [])
        # A server's error may go on to quote a request, such as its grammar.
        more = () if self.summary.served else hit.following
        new = Raised(line, tuple(places), chain=(line,), more=more)
        old = self.summary.raised
        if self._caught or self._is_of_bystander(new):
            self._caught, self._caught_line = False, hit.number
            self.summary = replace(self.summary, traceback=old is not None)
        elif new.is_echo or (old and old.is_in_vllm and new.is_of_tool):
            return
        elif old and (self._chained or old.is_wrapper or new.is_wrapper):
            self._chained, self._chained_line = False, hit.number
            self._before_exception = self.summary
            if (root := old.followed_by(new)).line == new.line:
                self._exception_line = hit.number
            self.summary = replace(
                self.summary, raised=root, frames=self.summary.frames | self._frames_of(hit)
            )
        elif not self._exception_is_root:
            # The first exception after a fatal line is its cause. Otherwise the last is likeliest.
            self._before_exception, self._exception_line = self.summary, hit.number
            self._exception_is_root = bool(self.summary.fatal)
            self._raiser, self._chained = hit.process, False
            self.summary = replace(
                self.summary, raised=new, ending=whole, frames=self._frames_of(hit)
            )
            if self._exception_is_root:
                self._outlive_earlier(hit)

    def _is_of_bystander(self, new: Raised) -> bool:
        """Whether a program around vLLM raised it, once vLLM had come up or told its own error."""
        if new.is_of_helper:
            return True
        old = self.summary.raised
        has_spoken = self._has_final_error or (old and old.is_in_vllm and not old.is_wrapper)
        is_vllms = new.is_in_vllm or (old and self._chained) or self._is_server_ending
        is_outside = bool(new.places) and not is_vllms
        return is_outside and bool(has_spoken or (self.summary.came_up and not self.summary.fatal))

    def _outlive_earlier(self, hit: Hit[Meaning]) -> None:
        """A server may have gone on from any earlier error, a start from one of a past phase."""
        summary = self.summary

        def is_past(seen: Match) -> bool:
            return seen.line_number != hit.number and (
                summary.served or seen.phase != summary.phase
            )

        matches = (replace(it, outlived=True) if is_past(it) else it for it in summary.matches)
        self.summary = replace(self.summary, matches=tuple(matches))

    def _see_place(self, hit: Hit[Meaning]) -> None:
        raised = self.summary.raised
        if raised and re.match(CRASH, raised.line) and ", in" not in hit.lines[0]:
            outer = read_place(f"{hit.before}.py", hit.whole, None)
            self.summary = replace(
                self.summary, raised=replace(raised, places=(outer, *raised.places)[-MAX_PLACES:])
            )
            return
        if hit.process not in self._places and len(self._places) >= _MAX_PROCESSES:
            self._places.clear()
        places = self._places.setdefault(hit.process, [])
        places.append(read_place(f"{hit.before}.py", hit.whole, places[-1] if places else None))
        del places[:-MAX_PLACES]

    def _forget_frames(self, hit: Hit[Meaning]) -> None:
        for kept in (self._frames, self._places):
            kept.pop(hit.process, None)
            kept.pop(b"", None)

    def _frames_of(self, hit: Hit[Meaning]) -> frozenset[str]:
        """The frames of a hit's process, or of all where wrapping has cut its name off."""
        names = (hit.process, b"") if hit.process else self._frames
        return frozenset().union(*(self._frames.get(name, ()) for name in names))

    def _see_frame(self, frame: Frame, hit: Hit[Meaning]) -> None:
        if hit.harmless or self._caught:
            return
        if not self.summary.exception:
            self.summary = replace(self.summary, frames=self.summary.frames | {frame.name})
        if hit.process not in self._frames and len(self._frames) >= _MAX_PROCESSES:
            self._frames.clear()
        self._frames.setdefault(hit.process, set()).add(frame.name)
        if self.summary.matches or self.summary.exception:
            self.summary = replace(
                self.summary, later_frames=self.summary.later_frames | {frame.name}
            )

    def _see_signature(self, signature: Signature, hit: Hit[Meaning]) -> None:
        summary = self.summary
        frames = self._frames_of(hit)
        unexplained = summary.exception and self._exception_line != hit.number
        if (
            (hit.harmless and signature.weight is not Weight.HINT)
            or hit.number == self._caught_line
            or (signature.weight is Weight.ECHO and unexplained)
            or (signature.within and frames.isdisjoint(signature.within))
            or not re.search(signature.line, hit.lines[0])
            or sum(seen.signature is signature for seen in summary.matches)
            >= _MAX_MATCHES_OF_A_SIGNATURE
        ):
            return
        second_hand = hit.in_source or "vllm-up: " in hit.lines[0]
        weight = Weight.HINT if second_hand else signature.weight
        place = (summary.phase, hit.process, hit.number)
        seen = Match(signature, weight, hit.lines, hit.figures, frames, *place)
        fatal = summary.fatal or (hit.lines[0] if signature.fatal and not second_hand else None)
        self.summary = replace(self.summary, matches=(*summary.matches, seen), fatal=fatal)


def _seconds_between(earlier: bytes, later: bytes) -> int:
    """By two clocks of a log, within a day. Zero if either line has none."""
    clocks = [re.search(rb"(\d\d):(\d\d):(\d\d)", time) for time in (earlier, later)]
    seconds = [3600 * int(it[1]) + 60 * int(it[2]) + int(it[3]) for it in clocks if it]
    return max(0, seconds[1] - seconds[0]) if len(seconds) == 2 else 0


def read_on(summary: LogSummary, hits: Iterable[Hit[Meaning]]) -> LogSummary:
    reader = LogReader()
    reader.summary = summary
    for hit in hits:
        reader.take(hit)
    return reader.summary
