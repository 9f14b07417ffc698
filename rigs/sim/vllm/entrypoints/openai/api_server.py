import sys

from vllm.arguments import parse
from vllm.server import serve

if __name__ == "__main__":
    serve(parse(sys.argv[1:]))
