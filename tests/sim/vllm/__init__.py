"""A simulated vLLM. It fails from its own memory arithmetic and knows nothing of the launcher."""

from vllm.arguments import parse
from vllm.core import Core


class LLM:
    def __init__(self, model, **arguments):
        words = [f"--{name.replace('_', '-')}={value}" for name, value in arguments.items()]
        Core(parse(["--model", model, *(word.removesuffix("=True") for word in words)])).start()
