"""The response to each cause: its remedies, its advice, and how long it is remembered.

docs/causes.md is written from this table.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from vllm_up._errors import EXIT_NO_FIT, EXIT_NO_RETRY
from vllm_up._logs.causes import symptoms_of
from vllm_up._policy import advice, fixes
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.batches import (
    fit_mamba_slots,
    give_up_cache_for_warm_up,
    shrink_batches_for_cache,
    shrink_failed_batch,
    trade_batch_for_context,
)
from vllm_up._policy.remedies.cache import (
    cap_again,
    drop_spare_cache,
    fit_fixed_cache,
    fit_to_free_memory,
    raise_by_shortfall,
    raise_for_any_cache,
    shrink_cache,
)
from vllm_up._policy.remedies.context import (
    give_margins_to_warm_up,
    pass_fitted_length,
    shorten_context,
    take_margins_back,
    use_model_limit,
)
from vllm_up._policy.remedies.graphs import (
    give_up_spare_cache,
    go_eager,
    go_eager_for_cache,
    leave_compiled_code,
    shrink_graphs,
    skip_compiling,
    skip_compiling_for_room,
    trade_graphs_for_cache,
    try_eager,
)
from vllm_up._policy.remedies.host import (
    adapt_to_the_host,
    ask_the_hub_again,
    drop_custom_all_reduce,
    drop_kept_code,
    drop_p2p,
    go_offline,
    skip_compile_cache,
    spawn_as_usual,
    spawn_on_wsl,
    take_another_port,
    try_again,
    use_less_ram,
    use_less_shm,
    wait_for_the_driver,
)
from vllm_up._policy.remedies.kernels import (
    turn_off_component,
    use_piecewise_graphs,
    use_toolkit_ptxas,
)
from vllm_up._policy.remedies.permitted import (
    drop_failed_encoder,
    drop_media,
    offload_weights,
    use_float16,
    use_fp8_cache,
    use_more_gpus,
)
from vllm_up._policy.remedies.solved import cut_measured_batches, cut_to_the_least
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
    may_repeat: bool = False
    pause_s: float = 0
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
    # A fork can fail so too, and so can compiled code that is damaged or stale.
    may_be_our_fork: bool = False
    may_be_kept_code: bool = False
    # Any program can fail so, with no vLLM involved.
    not_only_vllm: bool = False
    # None keeps vLLM's own.
    exit_code: int | None = EXIT_NO_RETRY


_FOR_GRAPHS = (fit_to_free_memory, give_up_spare_cache, shrink_graphs, take_margins_back, go_eager)
_FOR_CACHE = (shrink_batches_for_cache, go_eager_for_cache)
_LESS_WEIGHT = (drop_media, offload_weights)
_FEWER_GRAPHS = (skip_compile_cache, use_piecewise_graphs, try_eager)

RESPONSES = {
    Cause.FREE_MEMORY: Response(
        advice=advice.free_the_memory,
        remedies=(cap_again,),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.KV_TOO_SMALL: Response(
        advice=advice.make_room_for_context,
        wants_cache=True,
        remedies=(
            raise_by_shortfall,
            trade_graphs_for_cache,
            cut_measured_batches,
            trade_batch_for_context,
            use_more_gpus,
            use_fp8_cache,
            shorten_context,
        ),
        last_resorts=(*_FOR_CACHE, *_LESS_WEIGHT, cut_to_the_least),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.CONTEXT_MISMATCH: Response(
        advice="give --max-model-len as a number",
        wants_cache=True,
        remedies=(pass_fitted_length,),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.NO_KV_MEMORY: Response(
        advice=advice.make_room_for_cache,
        wants_cache=True,
        remedies=(
            trade_graphs_for_cache,
            raise_for_any_cache,
            cut_measured_batches,
            use_more_gpus,
            *_FOR_CACHE,
        ),
        last_resorts=(*_LESS_WEIGHT, cut_to_the_least),
        adds_up=True,
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.OOM_WEIGHTS: Response(
        advice=advice.make_room_for_model,
        remedies=(use_more_gpus, *_LESS_WEIGHT),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.OOM_PROFILE: Response(
        advice=advice.make_room_for_batches,
        remedies=(
            give_up_cache_for_warm_up,
            give_margins_to_warm_up,
            drop_failed_encoder,
            cut_measured_batches,
            shrink_failed_batch,
        ),
        last_resorts=(
            drop_spare_cache,
            use_more_gpus,
            *_LESS_WEIGHT,
            skip_compiling_for_room,
            cut_to_the_least,
        ),
        adds_up=True,
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.OOM_GRAPHS: Response(
        advice=advice.make_room_beside_cache,
        remedies=_FOR_GRAPHS,
        # Warm-up runs the model without graphs too.
        last_resorts=(drop_spare_cache, *_LESS_WEIGHT),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.OOM_KV_ALLOC: Response(
        advice=advice.make_cache_smaller,
        remedies=(
            fit_to_free_memory,
            fit_fixed_cache,
            drop_spare_cache,
            take_margins_back,
            shrink_cache,
        ),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.OOM_UNKNOWN: Response(
        advice=advice.make_room_somewhere,
        remedies=_FOR_GRAPHS,
        last_resorts=(drop_spare_cache,),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.MEMORY_CHANGED: Response(
        advice=advice.start_again,
        remedies=(try_again,),
        may_repeat=True,
        exit_code=EXIT_NO_FIT,
    ),
    Cause.MAMBA_SLOTS: Response(
        advice=advice.fit_the_slots,
        wants_cache=True,
        remedies=(fit_mamba_slots,),
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.HOST_OOM: Response(
        advice=advice.make_room_in_ram,
        remedies=(use_less_ram,),
        not_only_vllm=True,
        exit_code=EXIT_NO_FIT,
        remembered_while=Same.MEMORY,
    ),
    Cause.SHM: Response(
        advice=advice.enlarge_shm,
        remembered_while=Same.SHM,
        remedies=(use_less_shm,),
    ),
    Cause.P2P: Response(
        advice=advice.do_without_p2p,
        remembered_while=Same.BOOT,
        remedies=(drop_custom_all_reduce, drop_p2p),
        may_be_our_fork=True,
    ),
    Cause.COMPILE: Response(
        advice=advice.do_without_compiling,
        remedies=(
            use_toolkit_ptxas,
            turn_off_component,
            skip_compile_cache,
            use_piecewise_graphs,
            skip_compiling,
        ),
        inspects=True,
        may_be_our_fork=True,
        may_be_kept_code=True,
    ),
    Cause.KERNEL: Response(
        advice=fixes.do_without_the_kernel,
        remedies=(turn_off_component,),
        last_resorts=(use_piecewise_graphs, leave_compiled_code),
        inspects=True,
        may_be_our_flag=True,
        may_be_our_fork=True,
        may_be_kept_code=True,
    ),
    Cause.GPU_FAULT: Response(
        advice=fixes.avoid_the_fault,
        remedies=(turn_off_component, *_FEWER_GRAPHS),
        exit_code=None,
        may_be_our_fork=True,
        may_be_kept_code=True,
    ),
    Cause.HANG: Response(
        advice=fixes.get_it_moving,
        remedies=(turn_off_component,),
        exit_code=None,
        may_be_our_fork=True,
        may_be_kept_code=True,
    ),
    Cause.BROKEN_INSTALL: Response(
        advice=fixes.mend_the_install,
        remedies=(turn_off_component,),
        inspects=True,
        not_only_vllm=True,
    ),
    Cause.ENGINE_BUG: Response(
        advice=fixes.report_the_bug,
        remedies=_FEWER_GRAPHS,
        inspects=True,
        may_be_our_flag=True,
        not_only_vllm=True,
        exit_code=None,
        may_be_our_fork=True,
        may_be_kept_code=True,
    ),
    Cause.CONTEXT_OVER_MODEL: Response(
        advice=advice.keep_to_the_limit,
        remembered_while=Same.MODEL_FOLDER,
        remedies=(use_model_limit,),
    ),
    Cause.DTYPE: Response(
        advice=advice.change_the_dtype,
        remedies=(use_float16,),
        may_be_our_flag=True,
        remembered_while=Same.LINE,
    ),
    Cause.AUTH: Response(
        advice="accept the model's licence on its page, and set HF_TOKEN to a token of that account"
        "\nin Docker: `-e HF_TOKEN`, before the image's name",
    ),
    Cause.MODEL_NOT_FOUND: Response(
        advice="check the model's name and --revision, or that its folder holds config.json and "
        "weights\na private model looks like a missing one until HF_TOKEN is set",
        inspects=True,
    ),
    Cause.HUB: Response(
        advice=fixes.reach_the_hub,
        remedies=(ask_the_hub_again, go_offline),
        may_repeat=True,
        pause_s=5,
        inspects=True,
        not_only_vllm=True,
        exit_code=None,
    ),
    Cause.MODEL_FILES: Response(
        advice=fixes.fetch_the_files,
        inspects=True,
    ),
    Cause.WEIGHTS_MISMATCH: Response(
        advice=fixes.match_the_weights,
        inspects=True,
        may_be_our_flag=True,
    ),
    Cause.UNSUPPORTED_MODEL: Response(
        advice=fixes.use_another_release,
        inspects=True,
        may_be_our_flag=True,
    ),
    Cause.REMOTE_CODE: Response(
        advice="pass --trust-remote-code if you trust its authors: their code then runs here",
        remembered_while=Same.LINE,
    ),
    Cause.BAD_ARGS: Response(
        advice=fixes.correct_the_line,
        may_be_our_flag=True,
        not_only_vllm=True,
        remembered_while=Same.LINE,
    ),
    Cause.DRIVER: Response(
        advice=fixes.check_the_driver,
        remedies=(wait_for_the_driver, turn_off_component, spawn_on_wsl),
        may_repeat=True,
        pause_s=15,
        passing=(Detail.NOT_READY,),
        inspects=True,
        may_be_our_fork=True,
    ),
    Cause.PARALLEL_LAYOUT: Response(
        advice=advice.split_otherwise,
        may_be_our_flag=True,
        remembered_while=Same.LINE,
    ),
    Cause.PORT_IN_USE: Response(
        advice=advice.free_the_port,
        remedies=(take_another_port,),
        may_repeat=True,
        pause_s=1,
        not_only_vllm=True,
    ),
    Cause.DISK_FULL: Response(
        advice="see `df -h`, and free or enlarge the disk that the error names"
        "\nor move weights by HF_HOME, compiled code by VLLM_CACHE_ROOT, and the rest by TMPDIR",
        not_only_vllm=True,
    ),
    Cause.ENVIRONMENT: Response(
        advice=fixes.mend_the_surroundings,
        remedies=(adapt_to_the_host,),
        remembered_while=Same.BOOT,
        not_only_vllm=True,
        may_be_our_fork=True,
    ),
    Cause.NODE_LOST: Response(
        advice="see the last words of the node that ended first, and start all nodes again",
        exit_code=None,
    ),
    Cause.FORKING: Response(
        advice="pass --up-fast off",
        remedies=(spawn_as_usual,),
        exit_code=None,
        remembered_while=Same.LINE,
    ),
    Cause.KEPT_CODE: Response(
        advice="pass --up-cache-dir off",
        remedies=(drop_kept_code,),
        exit_code=None,
    ),
    Cause.KILLED: Response(
        advice="nothing showed a lack of memory, so nothing was changed: start again\n"
        "if you did not end it, look for who did: a probe, a scheduler, earlyoom, or see `dmesg`",
        exit_code=None,
    ),
    Cause.OTHER: Response(
        advice=fixes.find_the_cause,
        remedies=(skip_compile_cache, use_piecewise_graphs, try_eager),
        inspects=True,
        may_be_our_flag=True,
        exit_code=None,
        may_be_our_fork=True,
        may_be_kept_code=True,
    ),
}


def advice_for(failed: FailedAttempt) -> str:
    """What a look at the machine found, what is known of this kind of the cause, and the rest."""
    cause, response = failed.failure.cause, RESPONSES[failed.failure.cause]
    known = [each.advice for each in symptoms_of(cause).signatures if failed.shows(each.detail)]
    general = response.advice if isinstance(response.advice, str) else response.advice(failed)
    found = [f"{each.problem}: {each.fix}" for each in failed.failure.problems]
    return "\n".join(filter(None, [*found, fixes.component_fix(failed), *known, general]))
