"""Inside the engine core: sizes the cache again, with another fraction or a shorter context.

The weights stay loaded and the model compiled. The engine core itself tells the workers of a
length that has changed.
"""

import inspect
import os
from collections.abc import Callable
from typing import Any

from . import batches, channel, server, spare, worker
from .channel import CACHE, EARLY_CACHE, FRACTION, LENGTH, MEASURE, stepping_aside

# The length with which vLLM chooses one itself.
_AUTO = -1
_MAX_ROUNDS = 8

_engine: Any = None
# The context that is wanted, while a shorter one stands in for it until the warm-up is over.
_wanted_length: int | None = None


def note_engine(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    global _engine, _wanted_length
    _engine = engine
    try:
        return original(engine, *args, **kwargs)
    finally:
        # A program may let go of this engine, and start another in the same process.
        _engine = _wanted_length = None
        worker.forget()


def size(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    def resize(gains: list[int]) -> None:
        call = inspect.signature(original).bind(vllm_config, *args, **kwargs)
        available = call.arguments["available_memory"]
        available[:] = [each + gained for each, gained in zip(available, gains, strict=True)]

    def size_cache() -> Any:
        return original(vllm_config, *args, **kwargs)

    is_early = getattr(vllm_config.cache_config, "enable_extensible_kv_cache", False)
    sizing = _Sizing(vllm_config, EARLY_CACHE if is_early else CACHE, resize, may_measure=True)
    result = sizing.run(size_cache)
    return result if is_early else spare.trim(vllm_config, size_cache, result)


def size_after_warm_up(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    def resize(blocks: list[int]) -> None:
        call = inspect.signature(original).bind(vllm_config, *args, **kwargs)
        results = call.arguments["compilation_times"]
        results[:] = [each._replace(num_kv_blocks=min(blocks)) for each in results]

    def size_cache() -> Any:
        spare.trim_measured(original, vllm_config, *args, **kwargs)
        return original(vllm_config, *args, **kwargs)

    if _wanted_length:
        vllm_config.model_config.max_model_len = _wanted_length
    # With the graphs there, a rank could run out in a trial and leave the others waiting.
    is_alone = vllm_config.parallel_config.world_size == 1
    sizing = _Sizing(vllm_config, CACHE, resize, may_measure=is_alone)
    return sizing.run(size_cache)


class _Sizing:
    def __init__(
        self, config: Any, place: str, resize: Callable[[list[int]], None], *, may_measure: bool
    ) -> None:
        self._model, self._place, self._resize = config.model_config, place, resize
        self._can = [LENGTH, FRACTION, MEASURE] if may_measure else [LENGTH, FRACTION]

    def run(self, size_cache: Callable[[], Any]) -> Any:
        if _engine is None or not hasattr(self._model, "original_max_model_len"):
            return size_cache()
        was_shortened = False
        for _ in range(_MAX_ROUNDS):
            length = self._model.max_model_len
            try:
                result = size_cache()
            except ValueError as error:
                if not self._mend(error, {"max_model_len": length}):
                    raise
                continue
            # Left to choose, vLLM does not fail, and would pay with context for a cap of ours.
            fitted = self._model.max_model_len
            was_shortened = was_shortened or fitted < length
            if was_shortened:
                channel.tell({"fitted_len": fitted})
            figures = {"max_model_len": length, "estimated_max_len": fitted}
            if fitted == length or not self._mend(None, figures):
                return result
            self._model.max_model_len = length
        return size_cache()

    def _mend(self, error: ValueError | None, figures: dict[str, float]) -> bool:
        global _wanted_length
        with stepping_aside("mending in place"):
            figures["server_asks"] = int(server.VARIABLE in os.environ)
            is_auto = self._model.original_max_model_len == _AUTO
            can = [each for each in self._can if not (is_auto and each == LENGTH)]
            answer = channel.ask(self._place, error, can, figures)
            if MEASURE in answer:
                self._can.remove(MEASURE)
                _engine.collective_rpc(batches.report)
            if FRACTION in answer:
                sizes = _engine.collective_rpc(worker.resize, args=(answer[FRACTION],))
                if None in sizes:
                    return False
                self._resize(sizes)
            if LENGTH in answer:
                if self._place == EARLY_CACHE:
                    _wanted_length = _wanted_length or self._model.max_model_len
                self._model.max_model_len = answer[LENGTH]
            return bool(answer)
        return False
