"""Slips of the keyboard: a command that would be taken for a model, and an unknown variable."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from vllm_up._errors import UsageError
from vllm_up._request.folders import IMAGE_CACHES, cached_models
from vllm_up._request.grammar import plain_flag, split_flags
from vllm_up._request.options import DISABLE, OPTIONS
from vllm_up._serve.reporter import Reporter

COMMANDS = ("plan", "status", "run", "explain", "doctor")
# These are commands only where no model or program has their name.
HELP_COMMANDS = ("help", "completion")
# What to type in place of each word, or of one that is near it.
_MEANT = {
    **{name: name for name in (*COMMANDS, *HELP_COMMANDS, "serve", "vllm")},
    "version": "--version",
}
# The words of other tools, and vLLM's own commands.
_SYNONYMS = {
    **dict.fromkeys(("start", "up"), "serve"),
    **dict.fromkeys(("list", "health"), "status"),
    **dict.fromkeys(("check", "diagnose"), "doctor"),
    **dict.fromkeys(("-v", "-V"), "--version"),
    **{name: f"vllm {name}" for name in ("bench", "chat", "complete", "collect-env", "run-batch")},
}
# With one of these, a model may have any name: it is looked up elsewhere, or only a label.
_OTHER_HUBS = ("HF_ENDPOINT", "VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH")
_OTHER_SOURCES = (
    "--config",
    "--config-format",
    "--download-dir",
    "--hf-config-path",
    "--load-format",
    "--model-weights",
)

# The names that a launcher further out has warned of, with commas between.
_WARNED = "VLLMUP_WARNED"
# The launcher sets these for its own processes, and for its plugin.
_INTERNAL = (
    _WARNED,
    IMAGE_CACHES,
    "VLLMUP_CACHED_REQUESTS",
    "VLLMUP_CHANNEL",
    "VLLMUP_CLONE_WEIGHTS",
    "VLLMUP_COPY_TOKENIZER_LATER",
    "VLLMUP_FREEZE_IMPORTS",
    "VLLMUP_PLANNER",
    "VLLMUP_QUEUE_CHUNK_BYTES",
    "VLLMUP_RELAY",
    "VLLMUP_SERVER_ASKS",
    "VLLMUP_SHARED_INDUCTOR",
    "VLLMUP_SHARED_TRITON",
)
_PREFIX = "VLLMUP_"
_LIKE_OURS = r"(?is)vllm[_-]?up[_-](.*)"
# What Kubernetes sets for a Service, such as one named vllm-up. Its NAME_PORT is a URI.
_OF_A_SERVICE = r"_(?:SERVICE_HOST|SERVICE_PORT(?:_\w+)?|PORT_\d+_(?:TCP|UDP|SCTP)(?:_\w+)?)$"


def asks_launcher_for_help(words: Sequence[str], env: Mapping[str, str]) -> bool:
    """Whether a line that would be taken for a model's is `help` or `completion`."""
    if not words or words[0] not in HELP_COMMANDS:
        return False
    return _has_second_word(words) or not _is_model_here(words[0], env)


def answer_slip(words: Sequence[str], env: Mapping[str, str], reporter: Reporter) -> None:
    """Raises UsageError if the word in the model's place was meant for a command.

    Where it may be a model that cannot be seen from here, that is only a warning.
    """
    word = words[0] if words else ""
    # A flag with more words after it is vLLM's.
    if (word.startswith("-") and len(words) > 1) or not (meant := meant_by(word)):
        return
    hint = f"no command {word!r}; did you mean `vllm-up {meant}`?"
    if word.startswith("-"):
        raise UsageError(hint)
    if _is_model_here(word, env) and not _has_second_word(words):
        return
    if _has_second_word(words) or not _has_other_source(words, env):
        raise UsageError(f"{hint} To serve a model of that name, write `vllm-up serve {word}`")
    reporter.warn(f"{hint} It is taken for a model, as in `vllm-up serve {word}`")


def meant_by(word: str) -> str | None:
    """What to type in place of a word that is like a command."""
    if word in _SYNONYMS:
        return _SYNONYMS[word]
    # All but `ctrl` of the Hub's names without an organisation have a digit or a dash.
    if not re.fullmatch(r"-{0,2}[A-Za-z]+", word):
        return None
    close = _nearest(word.lstrip("-"), _MEANT)
    return _MEANT[close] if close else None


def _has_second_word(words: Sequence[str]) -> bool:
    """Whether vLLM is sure to refuse the line, since it takes only one model."""
    return len(words) > 1 and not words[1].startswith("-")


def _is_model_here(word: str, env: Mapping[str, str]) -> bool:
    return os.path.lexists(word) or word.lower() in map(str.lower, cached_models(env))


def _has_other_source(words: Sequence[str], env: Mapping[str, str]) -> bool:
    flags = [plain_flag(spelling) for _at, spelling, _values in split_flags(words)]
    # vLLM takes the beginning of a flag for the whole. `--model` is a flag of its own.
    has_source = any(
        source.startswith(flag) for source in _OTHER_SOURCES for flag in flags if flag != "--model"
    )
    return has_source or any(map(env.get, _OTHER_HUBS))


def warn_of_variables(env: Mapping[str, str], reporter: Reporter) -> dict[str, str]:
    """Warns of each variable that looks like ours, and is not.

    Returns `env` with a mark, by which a launcher further in does not repeat that.
    """
    public = [DISABLE, *(option.variable for option in OPTIONS)]
    warned = list(filter(None, env.get(_WARNED, "").split(",")))
    known = {*public, *_INTERNAL, *warned}
    for name, value in sorted(env.items()):
        found = re.fullmatch(_LIKE_OURS, name)
        if not found or name in known or not value.strip() or _is_of_service(name, value):
            continue
        close = _nearest(found[1], [each.removeprefix(_PREFIX) for each in public])
        # Under another prefix it may be the user's own, such as VLLM_UP_IMAGE in a script.
        if close or name.startswith(_PREFIX):
            hint = f"did you mean {_PREFIX}{close}?" if close else "`vllm-up --help` lists them"
            reporter.warn(f"{name} is not one of the launcher's variables, and is ignored; {hint}")
            warned.append(name)
    return {**env, _WARNED: ",".join(warned)} if warned else dict(env)


def _is_of_service(name: str, value: str) -> bool:
    return bool(re.search(_OF_A_SERVICE, name)) or (name.endswith("_PORT") and "://" in value)


def _nearest(word: str, choices: Collection[str]) -> str | None:
    """Also finds a short word with its letters swapped, which is too unlike for `nearest`."""
    # Not at the top, since hardly any launch comes here.
    from vllm_up._engine.flags import nearest

    swapped = (each for each in choices if sorted(each.lower()) == sorted(word.lower()))
    return next(swapped, None) or nearest(word, choices)
