"""Advice from what an error names: a flag, its choices, or a way out in its own words."""

import re
from dataclasses import replace

from vllm_up._engine.flags import describe_flag, is_flag, nearest, release_without
from vllm_up._policy.advice.ways import how_to_set, likely_engine, this_vllm
from vllm_up._policy.failed import FailedAttempt
from vllm_up._request import grammar
from vllm_up._situation import Detail

_MAX_NAMES, _MAX_CHOICES, _MAX_QUOTE_CHARS = 4, 12, 240
_SETTING = r"(?<![\w-])--[a-z]{2}[\w-]*|\b[A-Z]{3,}(?:_[A-Z0-9]+)+"
_TELLS_HOW = (
    rf"{_SETTING}|pip install|`\w+(?:_\w+)+`|\b[a-z]+_[a-z_]+=|\b(?:[Ii]nstall|[Uu]pgrade) \w"
)
_ASKS = (
    r"(?i)\b(?:please|try|consider|set|pass|use|install|upgrade|disable|enable|run with|unset)\b"
)
_NEEDS = r"\b(?:needs|requires) [\w-]+ ?[<>=]{0,2} ?\d+\.\d"
# These only show more, or are advised only where they are safe.
_MENDS_NOTHING = (
    r"TORCH(?:DYNAMO|INDUCTOR)?_(?:VERBOSE|LOGS|USE_CUDA_DSA|USE_HIP_DSA|SHOW)|LAUNCH_BLOCKING"
    r"|SERIALIZE_KERNEL|LOGGING_LEVEL|NCCL_DEBUG|ALLOW_LONG|trust.remote.code|git\+http|suppress_err"
)
_CHOICES = (
    r"(?:cho+se from|[Mm]ust be one of|Expected one of|Input should be(?= ')"
    r"|(?:Supported|Available|Valid) [\w ]{1,30}:?(?= (?:dict_keys\()?[\[{'])):? ([^)\]}\n]+)"
)
_REFUSED_VALUE = (
    r"(?i:invalid|unknown|unsupported) [\w -]{1,40}[:=] ?'?([\w.-]*\w)|input_value='([\w.-]+)'"
    r"|parser '([\w.-]+)' not found"
)
# What few lines have, and what is at fault more often than the rest of vLLM.
_UNUSUAL = (
    r"--(?:spec\w*-\w+|kv-(?:transfer|offloading|cache-dtype).*|\w+-backend|async-scheduling"
    r"|enable-(?:lora|expert-parallel|dbo|eplb|sleep-mode)|compilation-config|hf-overrides"
    r"|decode-context-parallel-size|block-size|cpu-offload-gb)"
)
_OF_ANY_LINE = r"--(?:model(?:-tag)?|tokenizer|host|port|dtype|seed)"
_AROUND_A_NAME = r"^--(?:no-)?(?:enable-|disable-)?|-(?:config|size)$"
_FEATURES = {
    Detail.DRAFT: ("speculative decoding", "--speculative-config"),
    Detail.CONNECTOR: ("the KV connector", grammar.KV_TRANSFER),
}


def correct_the_line(failed: FailedAttempt) -> str:
    if failed.failure.named_switch or failed.shows(Detail.PORT_URI):
        return ""
    if least := failed.figure("least_batched_tokens"):
        return f"pass --max-num-batched-tokens={least:.0f} or more"
    if failed.shows(Detail.TLS):
        return (
            "see that --ssl-certfile, --ssl-keyfile and --ssl-ca-certs name PEM files that this "
            "user can read, in the container too\nthe key must be the certificate's, and have no "
            "passphrase"
        )
    if lacking := re.search(r"Cannot find the config file for (\w+)", _text(failed)):
        return f"take out --quantization, or name a checkpoint that is in {lacking[1]}"
    if failed.shows(Detail.ADAPTER):
        return (
            "see that each path in --lora-modules holds adapter_config.json and the adapter's "
            "weights, in the container too"
        )
    ways = [*_unknown_words(failed), *choices(failed), *_refused_fields(failed)]
    if not ways and re.search(r"(?i)chat.template", _text(failed)):
        return "give --chat-template the path of a Jinja file that is there, in the container too"
    if ways or own_words(failed):
        return "\n".join(ways or _named_in_line(failed))
    if not _named_in_line(failed) and (named := _named_settings(failed)):
        return f"correct {' or '.join(named[:_MAX_NAMES])}"
    return "\n".join(without_extras(failed)) or (
        f"start with the model alone, and add the flags back one by one; `vllm serve --help=all` "
        f"shows what {this_vllm(failed)} takes"
    )


def own_words(failed: FailedAttempt) -> str:
    """Many errors name their cure, often past where the evidence is cut."""
    if typed := failed.failure.named_switch:
        setting, request = typed.partition("=")[0], failed.situation.request
        is_chosen = setting in request.env or setting in request.typed
        return f"{how_to_set(typed)}{' in place of yours' if is_chosen else ''}, as vLLM asks"
    telling = (
        sentence
        for sentence in _sentences(failed)
        if (re.search(_TELLS_HOW, sentence) and re.search(_ASKS, sentence))
        or re.search(_NEEDS, sentence)
        if not re.search(_MENDS_NOTHING, sentence)
    )
    return next((f"the error says: {each[:_MAX_QUOTE_CHARS]}" for each in telling), "")


def choices(failed: FailedAttempt) -> list[str]:
    """The nearest of the values that the error offers, or else those values."""
    text = _text(failed)
    if not (offer := re.search(_CHOICES, text.replace(" [type=", "]"))):
        return []
    words = re.findall(r"[\w.-]*\w", offer[1].replace("torch.", "").replace("dict_keys", ""))
    offered = [word for word in dict.fromkeys(words) if word not in ("or", "and")]
    wrong = next(("".join(found) for found in re.findall(_REFUSED_VALUE, text)), "")
    if wrong and (close := nearest(wrong, offered)):
        return [f"write {close} in place of {wrong}"]
    listed = ", ".join(offered[:_MAX_CHOICES]) + (", ..." if offered[_MAX_CHOICES:] else "")
    flag = re.search(r"argument (--[\w-]+)", text)
    what = f"give {flag[1]}" if flag else f"in place of {wrong}, take" if wrong else "take"
    return [f"{what} one of {listed}"] if offered else []


def without_extras(failed: FailedAttempt) -> list[str]:
    """Against the flags that the error names, the feature that it failed in, or rare flags."""
    if named := _named_in_line(failed):
        return named
    shown = (row for detail, row in _FEATURES.items() if failed.shows(detail))
    if row := next(shown, None):
        return [f"do without {row[0]}, in which it failed: take out {row[1]}"]
    extras = [
        flag
        for flag, value in failed.situation.request.typed.items()
        if value != "auto" and not re.fullmatch(_OF_ANY_LINE, flag)
        if re.fullmatch(_UNUSUAL, flag) or not is_flag(flag)
    ]
    extras.sort(key=lambda flag: is_flag(flag) and not flag.startswith("--spec"))
    return [f"try without {', '.join(extras[:_MAX_NAMES])}"] if extras else []


def _unknown_words(failed: FailedAttempt) -> list[str]:
    words = _text(failed).partition("unrecognized arguments:")[2].partition("\n")[0]
    if not words:
        return []
    if not (unknown := re.findall(r"(?<!\S)--[\w-]+", words)):
        return [
            f"take out{words[:_MAX_QUOTE_CHARS]}; a value with spaces, such as JSON, needs quotes"
        ]
    engine = likely_engine(failed)
    if not failed.situation.engine.is_dated:
        # A release that refuses a flag is one that lacks it.
        engine = replace(engine, release=release_without(unknown))
    return [describe_flag(flag, engine) for flag in list(dict.fromkeys(unknown))[:_MAX_NAMES]]


def _refused_fields(failed: FailedAttempt) -> list[str]:
    """pydantic gives a field's name, and on the next line what is wrong with it."""
    fields = re.findall(
        r"(?m)^([a-z][\w.]*)\n(?!Value error|Assertion)(.+?) \[type=", _text(failed)
    )
    names = {name: f"--{name.replace('_', '-')}" for name, _why in fields}
    return [
        f"correct {names[name] if is_flag(names[name]) else name}: {why[:_MAX_QUOTE_CHARS]}"
        for name, why in fields[:_MAX_NAMES]
    ]


def _named_settings(failed: FailedAttempt) -> list[str]:
    """Those that the error names as flags, as variables, or as Python's arguments."""
    text = " ".join(_sentences(failed))
    as_flags = (f"--{name.replace('_', '-')}" for name in re.findall(r"\b[a-z]+(?:_[a-z]+)+", text))
    return list(dict.fromkeys([*re.findall(_SETTING, text), *filter(is_flag, as_flags)]))


def _named_in_line(failed: FailedAttempt) -> list[str]:
    """Advice against the line's own flags that the error names, in any spelling or in words."""
    words = re.sub(r"[\W_]+", "-", f" {' '.join(_sentences(failed))} ".lower())
    named = [
        flag
        for flag, value in failed.situation.request.typed.items()
        if not re.fullmatch(_OF_ANY_LINE, flag) and value not in ("auto", "1")
        if f"-{re.sub(_AROUND_A_NAME, '', flag)}-" in words
    ]
    return [f"change or take out {' or '.join(named[:_MAX_NAMES])}"] if named else []


def _text(failed: FailedAttempt) -> str:
    return "\n".join(filter(None, [failed.failure.message, *failed.failure.evidence]))


def _sentences(failed: FailedAttempt) -> list[str]:
    # pydantic ends its reason with all the arguments.
    text = re.sub(r" \[type=.*|(?m:^For further information.*)", "", _text(failed))
    return [each.strip() for each in re.split(r"(?<=[.!]) (?=[A-Z])|\n", text)]
