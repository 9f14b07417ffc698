"""Finds secrets, and masks them in whatever the launcher prints or stores."""

import re
from collections.abc import Iterable, Mapping

from vllm_up._request.grammar import Use

MASK = "***"
_FLAGS = ("--api-key", "--hf-token")
_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "VLLM_API_KEY")
_SECRET_NAME = re.compile(r"(?:TOKEN|KEY|SECRET|PASSWORD|PASSWD)$")
# A shorter value is masked only as a whole word: it would turn up inside ordinary ones.
_DISTINCTIVE_LENGTH = 8
# Secrets that vLLM may quote although the launcher was not given them as such.
_SHAPES = re.compile(
    r"(?P<label>://|Bearer "
    r"|(?:api[-_]?key|[-_]token|secret|password|signature)['\"]?(?:=|: ?)\[?['\"]?"
    r"|--(?:api[-_]?key|hf[-_]token) )"
    r"(?:(?<=://)[^/\s@]{1,512}(?=@)|(?<!://)[^\s'\"&,]+)"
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


def mask(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        # Python's errors quote values by repr, which escapes some characters.
        for form in (secret, repr(secret)[1:-1]):
            if len(secret) >= _DISTINCTIVE_LENGTH:
                text = text.replace(form, MASK)
            else:
                text = re.sub(rf"(?<![\w.-]){re.escape(form)}(?![\w-]|\.\d)", MASK, text)
    return _SHAPES.sub(lambda match: (match["label"] or "") + MASK, text)


def quote(lines: Iterable[str], secrets: Iterable[str], most_chars: int = 300) -> tuple[str, ...]:
    """Lines of vLLM's, fit to stand in ours. Masked before they are cut, or half would show."""
    masked = (mask(line, secrets) for line in lines)
    return tuple(line[:most_chars] + "..." * (len(line) > most_chars) for line in masked)
