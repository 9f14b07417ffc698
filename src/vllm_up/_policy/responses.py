"""The response to each cause: its remedies, its advice, and how long it is remembered.

docs/causes.md is written from this table.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from vllm_up._errors import EXIT_NO_FIT, EXIT_NO_RETRY
from vllm_up._logs.causes import symptoms_of
from vllm_up._policy.advice import line, memory, model, ranks, software, surroundings
from vllm_up._policy.advice.ways import worth_trying
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies import (
    batches,
    cache,
    context,
    graphs,
    host,
    hub,
    kernels,
    permitted,
    solved,
)
from vllm_up._situation import Cause, Detail, Plan

Remedy = Callable[[FailedAttempt], Plan | None]


class Same(enum.Enum):
    """What has to be as it was, for a later launch to see that a cause still holds."""

    # The line, vLLM and the kind of GPU. All the others include this.
    LINE = enum.auto()
    # The free memory and the model's files.
    MEMORY = enum.auto()
    # This boot and these GPUs.
    BOOT = enum.auto()
    # The free space in /dev/shm.
    SHM = enum.auto()
    # The model's config, which only a folder shows in advance.
    MODEL_FOLDER = enum.auto()


@dataclass(frozen=True)
class Response:
    advice: str | Callable[[FailedAttempt], str]
    # Gentlest first. The last resorts come when none of these is left.
    remedies: tuple[Remedy, ...] = ()
    last_resorts: tuple[Remedy, ...] = ()
    # The last attempt gets all remedies together, in place of the strongest.
    adds_up: bool = False
    # The command that failed may be run again, after this long at first and twice that each time.
    repeats_after_s: float | None = None
    # The details with which it ends by itself, so that whoever restarts the launcher should.
    passing: tuple[Detail, ...] = ()
    # The packages and the model's files are looked at after it.
    inspects: bool = False
    # None: it can end where the launcher does not look, as in a token, a network or a package.
    remembered_while: Same | None = None
    # A higher fraction helps, so a cap of the launcher's may have been the cause.
    wants_cache: bool = False
    # It is also how vLLM refuses a flag that the launcher added.
    may_be_our_flag: bool = False
    # A fork can fail so too, or compiled code that is damaged or stale.
    may_be_shortcut: tuple[Cause, ...] = ()
    # Its error may name a way out: a harmless switch is then taken first, and any other is quoted.
    may_name_cure: bool = False
    # Any program can fail so, with no vLLM involved.
    not_only_vllm: bool = False
    # None keeps vLLM's own.
    exit_code: int | None = EXIT_NO_RETRY


@dataclass(frozen=True)
class Shortage(Response):
    """The response to a lack of memory."""

    remembered_while: Same | None = Same.MEMORY
    exit_code: int | None = EXIT_NO_FIT


_EITHER = (Cause.FORKING, Cause.KEPT_CODE)
_FOR_GRAPHS = (
    cache.fit_to_free_memory,
    graphs.give_up_spare_cache,
    graphs.shrink_graphs,
    context.take_margins_back,
    graphs.go_eager,
)
_FOR_CACHE = (batches.shrink_batches_for_cache, graphs.go_eager_for_cache)
_LESS_WEIGHT = (permitted.drop_media, permitted.offload_weights)
_FEWER_GRAPHS = (host.skip_compile_cache, kernels.use_piecewise_graphs, graphs.try_eager)

RESPONSES = {
    Cause.FREE_MEMORY: Shortage(
        advice=memory.free_the_memory,
        remedies=(cache.cap_again,),
    ),
    Cause.KV_TOO_SMALL: Shortage(
        advice=memory.make_room_for_context,
        wants_cache=True,
        remedies=(
            cache.raise_by_shortfall,
            graphs.trade_graphs_for_cache,
            solved.cut_measured_batches,
            batches.trade_batch_for_context,
            permitted.use_more_gpus,
            permitted.use_fp8_cache,
            context.shorten_context,
        ),
        last_resorts=(*_FOR_CACHE, *_LESS_WEIGHT, solved.cut_to_the_least),
    ),
    Cause.CONTEXT_MISMATCH: Shortage(
        advice="give --max-model-len as a number",
        wants_cache=True,
        remedies=(context.pass_fitted_length,),
    ),
    Cause.SPARE_CACHE: Shortage(
        advice="give --up-memory in place of --up-requests",
        remedies=(cache.keep_to_requests,),
    ),
    Cause.NO_KV_MEMORY: Shortage(
        advice=memory.make_room_for_cache,
        wants_cache=True,
        remedies=(
            graphs.trade_graphs_for_cache,
            cache.raise_for_any_cache,
            solved.cut_measured_batches,
            permitted.use_more_gpus,
            *_FOR_CACHE,
        ),
        last_resorts=(*_LESS_WEIGHT, solved.cut_to_the_least),
        adds_up=True,
    ),
    Cause.OOM_WEIGHTS: Shortage(
        advice=memory.make_room_for_model,
        remedies=(permitted.use_more_gpus, *_LESS_WEIGHT),
    ),
    Cause.OOM_PROFILE: Shortage(
        advice=memory.make_room_for_batches,
        remedies=(
            batches.give_up_cache_for_warm_up,
            context.give_margins_to_warm_up,
            permitted.drop_failed_encoder,
            solved.cut_measured_batches,
            batches.shrink_failed_batch,
        ),
        last_resorts=(
            cache.drop_spare_cache,
            permitted.use_more_gpus,
            *_LESS_WEIGHT,
            graphs.skip_compiling_for_room,
            solved.cut_to_the_least,
        ),
        adds_up=True,
    ),
    Cause.OOM_GRAPHS: Shortage(
        advice=memory.make_room_beside_cache,
        remedies=_FOR_GRAPHS,
        # Warm-up runs the model without graphs too.
        last_resorts=(cache.drop_spare_cache, *_LESS_WEIGHT),
    ),
    Cause.OOM_KV_ALLOC: Shortage(
        advice=memory.make_cache_smaller,
        remedies=(
            cache.fit_to_free_memory,
            cache.fit_fixed_cache,
            cache.drop_spare_cache,
            context.take_margins_back,
            cache.shrink_cache,
        ),
    ),
    Cause.OOM_UNKNOWN: Shortage(
        advice=memory.make_room_somewhere,
        remedies=_FOR_GRAPHS,
        last_resorts=(cache.drop_spare_cache,),
    ),
    Cause.MEMORY_CHANGED: Response(
        advice=memory.start_again,
        remedies=(host.try_again,),
        repeats_after_s=0,
        exit_code=EXIT_NO_FIT,
    ),
    Cause.MAMBA_SLOTS: Shortage(
        advice=memory.fit_the_slots,
        wants_cache=True,
        remedies=(batches.fit_mamba_slots,),
    ),
    Cause.HOST_OOM: Shortage(
        advice=memory.make_room_in_ram,
        remedies=(host.use_less_ram,),
        not_only_vllm=True,
    ),
    Cause.SHM: Response(
        advice=ranks.enlarge_shm,
        remembered_while=Same.SHM,
        remedies=(host.use_less_shm,),
    ),
    Cause.P2P: Response(
        advice=ranks.do_without_p2p,
        remembered_while=Same.BOOT,
        remedies=(host.drop_custom_all_reduce, host.drop_p2p),
        may_be_shortcut=(Cause.FORKING,),
    ),
    Cause.COMPILE: Response(
        advice=software.do_without_compiling,
        may_name_cure=True,
        remedies=(
            kernels.use_toolkit_ptxas,
            host.compile_kernels_afresh,
            kernels.turn_off_component,
            host.skip_compile_cache,
            kernels.use_piecewise_graphs,
            graphs.skip_compiling,
        ),
        inspects=True,
        may_be_shortcut=(Cause.KEPT_CODE,),
    ),
    Cause.KERNEL: Response(
        advice=software.do_without_the_kernel,
        may_name_cure=True,
        remedies=(kernels.turn_off_component,),
        last_resorts=(kernels.use_piecewise_graphs, graphs.leave_compiled_code),
        inspects=True,
        may_be_our_flag=True,
        may_be_shortcut=(Cause.KEPT_CODE,),
    ),
    Cause.GPU_FAULT: Response(
        advice=software.avoid_the_fault,
        remedies=(kernels.turn_off_component, *_FEWER_GRAPHS),
        exit_code=None,
        may_be_shortcut=_EITHER,
    ),
    Cause.HANG: Response(
        advice=software.get_it_moving,
        remedies=(kernels.turn_off_component,),
        exit_code=None,
        may_be_shortcut=_EITHER,
    ),
    Cause.BROKEN_INSTALL: Response(
        advice=software.mend_the_install,
        may_name_cure=True,
        remedies=(kernels.turn_off_component,),
        inspects=True,
        not_only_vllm=True,
    ),
    Cause.ENGINE_BUG: Response(
        advice=software.report_the_bug,
        may_name_cure=True,
        remedies=_FEWER_GRAPHS,
        inspects=True,
        may_be_our_flag=True,
        not_only_vllm=True,
        exit_code=None,
        may_be_shortcut=_EITHER,
    ),
    Cause.CONTEXT_OVER_MODEL: Response(
        advice=memory.keep_to_the_limit,
        remembered_while=Same.MODEL_FOLDER,
        remedies=(context.use_model_limit,),
    ),
    Cause.DTYPE: Response(
        advice=software.change_the_dtype,
        remedies=(permitted.use_float16,),
        may_be_our_flag=True,
        remembered_while=Same.LINE,
    ),
    Cause.AUTH: Response(
        advice=model.get_access,
        remedies=(hub.drop_bad_token,),
    ),
    Cause.MODEL_NOT_FOUND: Response(
        advice=model.find_the_model,
        inspects=True,
    ),
    Cause.HUB: Response(
        advice=model.reach_the_hub,
        remedies=(hub.download_without_xet, hub.ask_the_hub_again, hub.go_offline),
        repeats_after_s=5,
        inspects=True,
        not_only_vllm=True,
        exit_code=None,
    ),
    Cause.MODEL_FILES: Response(
        advice=model.fetch_the_files,
        inspects=True,
    ),
    Cause.WEIGHTS_MISMATCH: Response(
        advice=model.match_the_weights,
        may_name_cure=True,
        remedies=(permitted.drop_failed_encoder,),
        inspects=True,
        may_be_our_flag=True,
    ),
    Cause.UNSUPPORTED_MODEL: Response(
        advice=model.use_another_release,
        may_name_cure=True,
        inspects=True,
        may_be_our_flag=True,
    ),
    Cause.REMOTE_CODE: Response(
        advice="pass --trust-remote-code if you trust its authors: their code then runs here",
        remembered_while=Same.LINE,
    ),
    Cause.BAD_ARGS: Response(
        advice=line.correct_the_line,
        may_name_cure=True,
        may_be_our_flag=True,
        not_only_vllm=True,
        remembered_while=Same.LINE,
    ),
    Cause.DRIVER: Response(
        advice=surroundings.check_the_driver,
        remedies=(host.wait_for_the_driver, kernels.turn_off_component, host.spawn_on_wsl),
        repeats_after_s=15,
        passing=(Detail.NOT_READY,),
        inspects=True,
        may_be_shortcut=(Cause.FORKING,),
    ),
    Cause.PARALLEL_LAYOUT: Response(
        advice=ranks.split_otherwise,
        may_name_cure=True,
        may_be_our_flag=True,
        remembered_while=Same.LINE,
    ),
    Cause.PORT_IN_USE: Response(
        advice=ranks.free_the_port,
        remedies=(host.take_another_port,),
        repeats_after_s=1,
        not_only_vllm=True,
    ),
    Cause.DISK_FULL: Response(
        advice="see `df -h`, and free or enlarge the disk that the error names"
        "\nor move weights by HF_HOME, compiled code by VLLM_CACHE_ROOT, and the rest by TMPDIR",
        not_only_vllm=True,
    ),
    Cause.ENVIRONMENT: Response(
        advice=surroundings.mend_the_surroundings,
        may_name_cure=True,
        remedies=(host.adapt_to_the_host, host.use_fewer_threads),
        remembered_while=Same.BOOT,
        not_only_vllm=True,
        may_be_shortcut=(Cause.FORKING,),
    ),
    Cause.NODE_LOST: Response(
        advice="see the last words of the node that ended first, and start all nodes again",
        exit_code=None,
    ),
    Cause.FORKING: Response(
        advice="pass --up-fast off",
        remedies=(host.spawn_as_usual,),
        exit_code=None,
        remembered_while=Same.LINE,
    ),
    Cause.KEPT_CODE: Response(
        advice="pass --up-cache-dir off",
        remedies=(host.drop_kept_code,),
        exit_code=None,
    ),
    Cause.KILLED: Response(
        advice="nothing showed a lack of memory, so nothing was changed: start again\n"
        "if you did not end it, look for who did: a probe, a scheduler, earlyoom, or see `dmesg`",
        remedies=(host.see_if_it_recurs,),
        repeats_after_s=0,
        exit_code=None,
    ),
    Cause.OTHER: Response(
        advice=software.find_the_cause,
        may_name_cure=True,
        remedies=_FEWER_GRAPHS,
        inspects=True,
        may_be_our_flag=True,
        exit_code=None,
        may_be_shortcut=_EITHER,
    ),
}


def advice_for(failed: FailedAttempt) -> str:
    """What a look at the machine found, what is known of this kind of the cause, and the rest."""
    cause, response = failed.failure.cause, RESPONSES[failed.failure.cause]
    found = map(str, failed.failure.problems)
    known = [each.advice for each in symptoms_of(cause).signatures if failed.shows(each.detail)]
    asked = line.own_words(failed) if response.may_name_cure else ""
    general = response.advice if isinstance(response.advice, str) else response.advice(failed)
    ways = worth_trying(failed, "\n".join([asked, software.component_fix(failed), *known, general]))
    advice = "\n".join(filter(None, dict.fromkeys([*found, *ways]))).removeprefix("or ")
    return advice or software.for_a_report(failed)
