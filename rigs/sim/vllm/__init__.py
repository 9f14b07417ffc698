"""A simulated vLLM. It fails from its own memory arithmetic and knows nothing of the launcher."""

from .arguments import parse
from .core import Core
from .world import real_world


class LLM:
    def __init__(self, model, **arguments):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in arguments.items()]
        words = ["--model", model, *(word.removesuffix("=True") for word in words)]
        Core(parse(words), real_world()).start()
