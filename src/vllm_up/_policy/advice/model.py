"""Advice for a model that cannot be had or read: the Hub, its files, or its kind."""

import re

from vllm_up._policy.advice.line import choices, without_extras
from vllm_up._policy.advice.ways import either, likely_engine, permission, this_vllm
from vllm_up._policy.failed import FailedAttempt
from vllm_up._request import grammar
from vllm_up._request.grammar import NO_MEDIA
from vllm_up._situation import Detail

_RENEW = (
    "the token has expired or is wrong: put a new one in HF_TOKEN, or run `hf auth login`\n"
    "or, for a public model, unset HF_TOKEN and run `hf auth logout`"
)


def get_access(failed: FailedAttempt) -> str:
    if _token_is_bad(failed):
        return _RENEW
    if "fine-grained" in " ".join(failed.failure.evidence):
        return "let the token in HF_TOKEN read gated repositories, in its settings on the Hub"
    return (
        "accept the model's licence on its page, and set HF_TOKEN to a token of that account\n"
        "in Docker: `-e HF_TOKEN`, before the image's name"
    )


def find_the_model(failed: FailedAttempt) -> str:
    if _token_is_bad(failed):
        return _RENEW
    if failed.shows(Detail.PATH):
        return (
            "a folder that does not exist is taken for a name on the Hub: check the path, and in a "
            "container the volume that holds it"
        )
    check = (
        "check the model's name and --revision, or that its folder holds config.json and weights"
    )
    if failed.shows(Detail.OFFLINE):
        return (
            "the model is not in the cache and the Hub was not reached: unset HF_HUB_OFFLINE, "
            f"check the network, or mount the cache at HF_HOME\nor {check}"
        )
    return f"{check}\na private model looks like a missing one until HF_TOKEN is set"


def _token_is_bad(failed: FailedAttempt) -> bool:
    """Also where it is the attempt without that token that has failed."""
    failures = (failed.failure, *(each.failure for each in failed.earlier))
    return any(Detail.EXPIRED in each.details for each in failures)


def reach_the_hub(failed: FailedAttempt) -> str:
    offline = "if the model is whole in the cache, set HF_HUB_OFFLINE=1"
    if failed.shows(Detail.XET):
        return f"set HF_HUB_DISABLE_XET=1, or start again in a few minutes\n{offline}"
    if "modelscope" in f"{failed.failure.raised_in} {failed.failure.exception}":
        return f"check the network, DNS and HTTPS_PROXY, which ModelScope needs\n{offline}"
    if failed.shows(Detail.BUSY):
        return (
            f"start again in a few minutes; with HF_TOKEN set, the rate limit is higher\n{offline}"
        )
    return f"check the network, DNS, HTTPS_PROXY and HF_ENDPOINT where vLLM runs\n{offline}"


def fetch_the_files(failed: FailedAttempt) -> str:
    if failed.failure.problems:
        return ""
    place = f"{failed.failure.raised_in} {failed.failure.exception}"
    if re.search(r"(?i)tokeniz|sentencepiece", place):
        return (
            "the tokenizer's files are missing or damaged: download the model again\n"
            "or name the model that it was made from in --tokenizer"
        )
    return (
        "download it again: `hf download NAME --force-download`, or in a clone `git lfs pull`"
        "\n`vllm-up doctor MODEL` names a file that is cut short, missing or a git-lfs pointer"
    )


def match_the_weights(failed: FailedAttempt) -> str:
    ways = [
        f"upgrade: {this_vllm(failed)} may not know this checkpoint's layout or quantization",
        "make config.json's architectures, sizes and quantization those of the weights, or export "
        "the model again",
    ]
    if failed.shows(Detail.NO_ENCODER):
        has_flag = likely_engine(failed).has_flag(grammar.TEXT_ONLY)
        how = grammar.TEXT_ONLY if has_flag else f"{grammar.MEDIA_LIMITS}='{NO_MEDIA}'"
        allow = permission(failed, "text-only")
        return either([f"the checkpoint has no media encoder: pass {how}{allow}", ways[1]])
    if failed.shows(Detail.DRAFT):
        ways = [*without_extras(failed), *ways]
    elif failed.line.has("--quantization"):
        ways.insert(0, "take out --quantization, which vLLM reads from the checkpoint")
    if failed.shows(Detail.ABSENT):
        ways.insert(0, "download the model again, since shards may be missing")
    return either(ways)


def use_another_release(failed: FailedAttempt) -> str:
    if failed.shows(Detail.QUANTIZATION):
        return ""
    text = " ".join(failed.failure.evidence)
    if last := re.search(r"was supported in vLLM until v?([\d.]*\d)", text):
        return f"use vLLM {last[1]} or earlier"
    ways = [
        f"{this_vllm(failed)} may be older than the model: upgrade it, with the Transformers that "
        "it requires",
        "use the releases that the model's card names, or another checkpoint of the model",
    ]
    if "Unknown quantization" in text and failed.line.has("--quantization"):
        return either(["take out --quantization", *choices(failed), *ways])
    # Where it is a feature that the model lacks, a newer release is the longer way.
    if str(failed.failure.exception).startswith("NotImplementedError"):
        return either([*without_extras(failed), *ways])
    return either([*ways, *without_extras(failed)])
