"""A simulated vLLM. It fails from its own memory arithmetic and knows nothing of the launcher."""

import atexit
import gc
import sys
import types

from .arguments import parse
from .core import Core
from .world import real_world

# The tests end thousands of these.
atexit.register(gc.freeze)


class EngineArgs:
    def __init__(self, **arguments):
        vars(self).update(arguments)
        real_world().load_plugins()

    def create_engine_config(self):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items()]
        return parse([word.removesuffix("=True") for word in words])


# No file has this name, or the launcher would read from it which flags there are.
sys.modules["vllm.engine.arg_utils"] = types.SimpleNamespace(EngineArgs=EngineArgs)


class LLM:
    def __init__(self, model, **arguments):
        config = EngineArgs(model=model, **arguments).create_engine_config()
        real_world().record("ready", **Core(config, real_world()).start())
