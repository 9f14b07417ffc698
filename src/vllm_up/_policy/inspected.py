"""What a look at the line, the packages and the model's files adds to a failure."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vllm_up._machine.readings import Problem
from vllm_up._policy.actions import Inspected
from vllm_up._policy.decide import Verdict
from vllm_up._situation import Cause, Detail, Failure

_MAX_PROBLEMS = 3
# A damaged file shows as any of these.
_OF_FILES = (
    Cause.MODEL_FILES,
    Cause.WEIGHTS_MISMATCH,
    Cause.MODEL_NOT_FOUND,
    Cause.ENGINE_BUG,
    Cause.OTHER,
)
# What is wrong with a line shows as any of these.
_OF_THE_LINE = (
    *_OF_FILES,
    Cause.BAD_ARGS,
    Cause.AUTH,
    Cause.PARALLEL_LAYOUT,
    Cause.UNSUPPORTED_MODEL,
    Cause.REMOTE_CODE,
)


def with_line_findings(verdict: Verdict, findings: Sequence[Problem]) -> Verdict:
    """The findings come before the fix where they can explain the failure, and else after it."""
    new = [str(each) for each in findings if each.problem not in verdict.fix]
    is_explained = len(new) < len(findings)
    if verdict.failure.cause in _OF_THE_LINE and not is_explained:
        lines = [*new, verdict.fix]
    else:
        lines = [verdict.fix, *(f"also, {line}" for line in new)]
    return replace(verdict, fix="\n".join(lines))


def with_findings(failure: Failure, found: Inspected) -> Failure:
    """Working images break many a requirement, so only one that bears on the failure is told."""
    if found.is_cached:
        failure = replace(failure, details=failure.details | {Detail.CACHED})
    files = [problem for problem in found.problems if problem.name == "model_file"]
    if files and failure.cause in _OF_FILES and not failure.details & {Detail.RAN, Detail.SILENT}:
        return replace(failure, cause=Cause.MODEL_FILES, problems=tuple(files[:_MAX_PROBLEMS]))
    packages = [problem for problem in found.problems if problem not in files]
    told = [problem for problem in packages if _bears_on(problem, failure)]
    return replace(failure, problems=tuple(told[:_MAX_PROBLEMS]))


def _bears_on(problem: Problem, failure: Failure) -> bool:
    text = " ".join([*failure.evidence, failure.raised_in or ""]).lower().replace("_", "-")
    module = problem.subject.removesuffix("-python").removeprefix("py")
    if re.search(rf"(?<![\w-])(?:py)?{re.escape(module)}(?![\w-])", text):
        return failure.cause != Cause.HUB
    if failure.cause == Cause.DRIVER:
        return problem.name != "requirement"
    if failure.cause == Cause.BROKEN_INSTALL and "no module named" not in text:
        return problem.name == "other_build" or problem.subject in (
            "torch",
            "transformers",
            "numpy",
        )
    return failure.cause == Cause.UNSUPPORTED_MODEL and problem.subject == "transformers"
