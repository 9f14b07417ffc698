"""Finds secrets, and masks them in whatever the launcher prints or stores."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from vllm_up._request.grammar import Use, scan, split_flags

MASK = "***"
_FLAGS = ("--api-key", "--hf-token")
_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "VLLM_API_KEY")
_SECRET_NAME = re.compile(
    r"(?:TOKEN|KEY|SECRET|PASSWORD|PASSWD|PASSPHRASE|_PASS|_PAT|CONNECTION_STRING|_HEADERS)\d*$"
    # One of several, such as HF_TOKEN_READ, unless the name goes on to say something about it.
    r"|(?:TOKEN|(?:API|ACCESS)_?KEY|SECRET|PASSWORD)_"
    r"(?!\w*(?:PATH|FILE|DIR|NAME|UR[IL]|IDS?|THRESHOLD|LIMIT)$)"
)
# A shorter value is masked only as a whole word: it would turn up inside ordinary ones.
_DISTINCTIVE_LENGTH = 8
_MAX_QUOTE_CHARS = 300
# A tokenizer's tokens are no secrets, and neither are settings that speak of tokens.
_SPECIAL = (
    *("eos", "bos", "eot", "pad", "unk", "sep", "cls", "mask", "image", "video", "audio"),
    *("special", "per", "from", "implicit"),
)
# How the name of a secret ends: of a flag, a variable, a key in JSON or a parameter of a URL.
_NAME_END = (
    rf"(?:{''.join(f'(?<!(?<![a-z]){name})' for name in _SPECIAL)}[-_]token"
    r"|secret(?:[-_]?(?:id|value))?|pass(?:word|wd|phrase)|(?<![a-z])creds|signature"
    r"|connection[-_]?string"
    r"|(?:api|access|account|app|auth|client|encryption|licen[cs]e|master|private|secret|shared"
    r"|storage|subscription)[-_]?key(?:s|[-_]?id)?|(?:access|auth|refresh|sas|session)token)"
)
# Podman's own `--secret` takes a name.
_SECRET_FLAG = re.compile(
    rf"(?!--secret$)-[\w.+-]*(?:{_NAME_END}|\.token|authorization)", re.IGNORECASE
)
# For a shell, which puts the key in.
KEY_HEADER = "Authorization: Bearer $VLLM_API_KEY"
# A quote, which JSON inside JSON escapes.
_QUOTE = r"\\{0,7}['\"]"
# What stands between a name and its value.
_IS = rf"(?:{_QUOTE}\s{{0,20}}[=:]\s{{0,20}}|=|: ?)"
# A path that is mounted on another, whatever their names: "./hf_token:/run/hf_token:ro".
_PATH = r"/(?:(?!hf_[A-Za-z0-9]{20})[\w./-]){0,512}"
_MOUNT = rf"(?<![^\s'\"=,])(?:~|\.\.?)?{_PATH}:{_PATH}(?::(?:r[ow]|z))?(?![^\s'\",])"
_LABELS = (
    r"Bearer ",
    r"--(?:api[-_]?key|hf[-_]token) +",
    r"curl (?:[^\s'\"]{1,200} ){0,8}?(?:-u|--user) ",
    r"_proxy=[^\s:/@]{1,200}:(?=[^\s/@]{1,200}@)",
    rf"(?!(?<=/etc/)passwd:)(?:{_NAME_END}|credentials?|(?<=['\".])token|(?<=['\";])pwd"
    rf"|(?<=[a-z]_)auth|basicauth\.users){_IS}",
    r"(?:(?-i:(?<!IMPLICIT_)TOKEN|KEY|_PASS)|(?<=[?&;])(?:sig|key|token|code)"
    r"|(?<![^\s=:'\"])sig|^token)=",
)
_VALUES = (
    rf"(?P<list>\[\s*{_QUOTE})[^\]]{{0,4096}}?(?={_QUOTE}\s*\]|\Z)",
    rf"(?P<quote>{_QUOTE})(?:(?!(?P=quote))(?:\\.|.))+",
    # A bare value is no switch and no object, and the braces after it are not its own.
    r"(?!(?:true|false|null|none)(?![^\s'\"&,)}])|\{[\s\\'\"}])[^\s'\"&,]*[^\s'\"&,}]",
)
# Secrets that vLLM may quote although the launcher was not given them as such. A header's value may
# follow the name of its scheme. A URL's password ends at its last `@`, and may hold a slash.
_SHAPES = re.compile(
    rf"(?P<harmless>{_MOUNT}|{re.escape(KEY_HEADER)}(?=\"))"
    rf"|(?P<header>(?:authorization|cookie){_IS}\[?(?:{_QUOTE})?"
    r"(?:(?:Bearer|Basic|Token|ApiKey|Digest|Negotiate) )?)[^'\"\\\n]+"
    rf"|(?P<label>{'|'.join(_LABELS)})(?:{'|'.join(_VALUES)})"
    r"|(?P<scheme>://)(?:[^/\s:@]{1,512}:(?!\d+/)[^\s'\"]{0,512}|[^/\s'\"]{1,512})(?=@(?!sha256:))"
    r"|\bhf_[A-Za-z0-9]{20,}",
    re.IGNORECASE,
)


def find_secrets(uses: Iterable[Use], env: Mapping[str, str]) -> frozenset[str]:
    given = [value for use in uses if use.flag in _FLAGS for value in use.values]
    given += [
        value
        for name, value in env.items()
        if name in _VARIABLES or (_SECRET_NAME.search(name) and len(value) >= _DISTINCTIVE_LENGTH)
    ]
    return frozenset(value.strip() for value in given) - {""}


def secrets_in_flags(args: Sequence[str]) -> frozenset[str]:
    """The values of flags that are named like secrets, such as `--some-config.password VALUE`."""
    flags = split_flags(args)
    given = (values[0] for _at, name, values in flags if values and _SECRET_FLAG.fullmatch(name))
    # A small number is a count of tokens.
    return frozenset(value.strip() for value in given if not re.fullmatch(r"\s*\d{0,7}\s*", value))


def secrets_in_words(words: Sequence[str]) -> frozenset[str]:
    """The secrets in a command, in the variables that it sets, and in its shell text."""
    assigned = (word.removeprefix("--env=").partition("=") for word in words)
    found = find_secrets(scan(words), {name: value for name, _, value in assigned})
    found |= secrets_in_flags(words)
    for text in (word for word in words if len(word.split()) > 1):
        lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        inner: list[str] = []
        # What comes before an open quote still counts.
        with contextlib.suppress(ValueError):
            inner.extend("--end" if set(word) <= set(";&|()<>") else word for word in lexer)
        if len(inner) > 1:
            found |= secrets_in_words(inner)
    return found


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        # Python's errors quote values by repr, which escapes some characters.
        for form in (secret, repr(secret)[1:-1]):
            if len(secret) >= _DISTINCTIVE_LENGTH:
                text = text.replace(form, MASK)
            else:
                text = re.sub(rf"(?<![\w.-]){re.escape(form)}(?![\w-]|\.\d)", MASK, text)
    return _SHAPES.sub(lambda match: match["harmless"] or "".join(match.groups("")) + MASK, text)


def quote(lines: Iterable[str], secrets: Iterable[str]) -> tuple[str, ...]:
    """Lines of vLLM's, fit to stand in ours. Masked before they are cut, or half would show."""
    return tuple(_cut(mask(line, secrets)) for line in lines)


def _cut(line: str) -> str:
    # pydantic ends its reason with all the arguments.
    line = line.partition(" [type=")[0]
    if len(line) <= _MAX_QUOTE_CHARS:
        return line
    sentences = line[: line.rfind(". ", 0, _MAX_QUOTE_CHARS) + 1]
    return sentences if len(sentences) > _MAX_QUOTE_CHARS // 4 else f"{line[:_MAX_QUOTE_CHARS]}..."
