"""The forecast's door into the main job. It only advises, and costs nothing without a config."""

import os

from vllm_up._forecast.place import config_folder
from vllm_up._policy.budget import pools
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation


def advise(situation: Situation, plan: Plan) -> tuple[Plan, list[str]]:
    """The first plan and any warnings, from local files alone."""
    folder = config_folder(situation.request)
    if not (folder and os.path.lexists(folder / "config.json") and pools(situation)):
        return plan, []
    from vllm_up._forecast.fields import UnknownError
    from vllm_up._forecast.forecast import read_need
    from vllm_up._forecast.local import read_local
    from vllm_up._forecast.opening import advise_on

    try:
        if (checkpoint := read_local(situation.request)) is None:
            return plan, []
        return advise_on(situation, plan, read_need(situation, checkpoint))
    except UnknownError:
        return plan, []
    # Advice is no reason for a launch to fail, whatever a stranger's config holds.
    except Exception as error:  # noqa: BLE001
        return plan, [f"the forecast failed ({type(error).__name__}); going on without it"]
