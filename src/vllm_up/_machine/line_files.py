"""Looks at the files that a line names, for those that are missing or damaged."""

import contextlib
import json
import os
import re
import ssl
from collections.abc import Iterator
from pathlib import Path

from vllm_up._engine.release import Engine
from vllm_up._files import read_head
from vllm_up._machine.file_faults import IS_MISSING, file_fault
from vllm_up._machine.readings import Problem
from vllm_up._request import grammar
from vllm_up._request.request import Request
from vllm_up._units import MIB

_CHECK_PATH = "correct the path, and in a container the volume that holds it"
# No name on the Hub looks so, nor a URL.
_PATH = r"(?!\w+://)(?:[/.].*|(?!~)[^:]*/[^:]*/[^:]*)"
_PLAIN_FILES = ("--tool-parser-plugin", "--reasoning-parser-plugin")
_TLS_FILES = ("--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs")


def line_file_problems(request: Request, engine: Engine) -> Iterator[Problem]:
    typed = request.typed
    yield from _model_folder(request.model or "")
    if (tokenizer := typed.get("--tokenizer")) and _is_missing_path(tokenizer):
        yield _missing("--tokenizer", tokenizer)
    for flag in _PLAIN_FILES:
        if (name := typed.get(flag)) and name.endswith(".py") and not os.path.lexists(name):
            yield _missing(flag, name)
    if template := typed.get("--chat-template"):
        yield from _chat_template(template, engine)
    yield from _tls({flag: name for flag in _TLS_FILES if (name := typed.get(flag))})
    for path in _adapter_paths(request):
        yield from _adapter(path)


def _missing(flag: str, name: str) -> Problem:
    return Problem("line_file", f"{name}, which {flag} names, {IS_MISSING}", _CHECK_PATH, flag)


def _is_missing_path(name: str) -> bool:
    return re.fullmatch(_PATH, name) is not None and not os.path.lexists(Path(name))


def _model_folder(model: str) -> Iterator[Problem]:
    # A GGUF file may have its quantization after a colon, or be a file in a repository.
    paths = (model, model.partition(":")[0])
    if all(map(_is_missing_path, paths)) and not re.match(r"\w.*\.gguf$|\w+://", model):
        yield Problem("line_file", f"the model {model} {IS_MISSING}", _CHECK_PATH, "model")
    with contextlib.suppress(OSError):
        if model and not any(Path(model).iterdir()):
            yield Problem("line_file", f"the model's folder {model} is empty", _CHECK_PATH, "model")


def _chat_template(template: str, engine: Engine) -> Iterator[Problem]:
    # By these vLLM tells a template itself from a path.
    if re.search(r"[{}\n]", template):
        return
    built_in = Path(engine.folder or "", "transformers_utils/chat_templates", template)
    if not (os.path.lexists(template) or os.path.lexists(built_in)):
        yield _missing("--chat-template", template)
    elif fault := _text_fault(Path(template)):
        fix = "give the Jinja file itself; from GitHub, download it raw"
        yield Problem("line_file", f"the chat template {template} {fault}", fix, "--chat-template")


def _text_fault(path: Path) -> str | None:
    # Docker makes a folder where the file of a volume is missing.
    if path.is_dir():
        return "is a folder"
    # What is read from a pipe is gone for vLLM.
    if not path.is_file():
        return None
    try:
        head = read_head(path, MIB)
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if re.match(rb"(?i)\s*(?:<!DOCTYPE html|<html|404: Not Found)", head):
        return "is a web page"
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "is in UTF-16"
    return None if head.strip() else "is empty"


def _tls(files: dict[str, str]) -> Iterator[Problem]:
    faults = []
    for flag, name in files.items():
        if not os.path.lexists(name):
            faults.append(_missing(flag, name))
        elif fault := _text_fault(Path(name)):
            faults.append(
                Problem("line_file", f"{name}, which {flag} names, {fault}", _CHECK_PATH, flag)
            )
    yield from faults
    certificate = files.get("--ssl-certfile")
    if faults or not certificate or not all(map(os.path.isfile, files.values())):
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certificate, files.get("--ssl-keyfile"), password=lambda: b"")
        if authorities := files.get("--ssl-ca-certs"):
            context.load_verify_locations(authorities)
    except OSError as error:
        is_pair = getattr(error, "reason", None) != "KEY_VALUES_MISMATCH"
        what = "cannot be loaded" if is_pair else "do not belong together"
        fix = "give a certificate and its own key in PEM, the key without a passphrase"
        yield Problem("line_file", f"{' and '.join(files.values())} {what}", fix, "--ssl-certfile")


def _adapter_paths(request: Request) -> Iterator[str]:
    """Each is `name=path`, or a JSON object."""
    for _at, spelling, modules in grammar.split_flags(request.args):
        for module in modules if spelling.replace("_", "-") == "--lora-modules" else ():
            if not module.lstrip().startswith("{"):
                yield module.partition("=")[2]
                continue
            with contextlib.suppress(ValueError, LookupError, RecursionError):
                yield str(json.loads(module)["path"])


def _adapter(name: str) -> Iterator[Problem]:
    folder = Path(name)
    if _is_missing_path(name):
        yield _missing("--lora-modules", name)
    elif name and folder.is_dir():
        weights = folder / "adapter_model.safetensors"
        if not os.path.lexists(weights):
            weights = next(folder.glob("adapter_model.*"), weights)
        for path in (folder / "adapter_config.json", weights):
            if fault := file_fault(path, thorough=False):
                fix = "copy or download the adapter again"
                yield Problem("line_file", f"{path} {fault}", fix, "--lora-modules")
