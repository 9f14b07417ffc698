"""The values that an installed vLLM takes for a flag, read from its files."""

import ast
import re
from pathlib import Path

from vllm_up._engine.release import Engine
from vllm_up._files import read_head_text
from vllm_up._units import MIB

# For each flag, the file that lists its values and the name of that list.
_LISTS = {
    "--attention-backend": ("v1/attention/backends/registry.py", "AttentionBackendEnum"),
    "--chat-template-content-format": (
        "entrypoints/chat_utils.py renderers/chat_utils/types.py",
        "ChatTemplateContentFormatOption",
    ),
    "--dtype": ("config/model.py", "ModelDType"),
    "--kv-cache-dtype": ("config/cache.py", "CacheDType"),
    "--linear-backend": ("config/kernel.py", "LinearBackend"),
    "--load-format": ("model_executor/model_loader/__init__.py", "_LOAD_FORMAT_TO_MODEL_LOADER"),
    "--moe-backend": ("config/kernel.py", "(?:InTree)?MoEBackend"),
    "--quantization": ("model_executor/layers/quantization/__init__.py", "QuantizationMethods"),
    "--reasoning-parser": ("reasoning/__init__.py", "_REASONING_PARSERS_TO_REGISTER"),
    "--tool-call-parser": ("tool_parsers/__init__.py", "_TOOL_PARSERS_TO_REGISTER"),
}


def read_choices(engine: Engine, flag: str) -> list[str]:
    """Empty where that is not known. A plugin may add others."""
    if engine.folder is None or flag not in _LISTS:
        return []
    files, name = _LISTS[flag]
    choices = []
    for file in files.split():
        try:
            source = Path(engine.folder, file).read_text()
        except (OSError, ValueError):
            continue
        # Only those statements, each up to the next at the margin, since the files are long.
        for statement in re.findall(
            rf"(?m)^(?:class )?{name}\b.*\n(?:[ \]}}].*\n|\n)*?(?=[^\s\]}}]|\Z)", source
        ):
            choices += _values(statement)
    return choices


def has_plugins(engine: Engine) -> bool:
    """Whether a package other than vLLM and the launcher has a plugin for it."""
    files = (
        file for folder in engine.path for file in Path(folder).glob("*-info/entry_points.txt")
    )
    others = (file for file in files if not re.match(r"vllm(?:_cpu|_up\w*)?-", file.parent.name))
    return any(re.search(r"\[vllm\.\w+_plugins\]", read_head_text(file, MIB)) for file in others)


def _values(statement: str) -> list[str]:
    """The members of an enum, the keys of a dict, or the strings of a `Literal`."""
    try:
        (node,) = ast.parse(statement).body
    except (SyntaxError, ValueError):
        return []
    if isinstance(node, ast.ClassDef):
        targets = (each.targets[0] for each in node.body if isinstance(each, ast.Assign))
        return [target.id for target in targets if isinstance(target, ast.Name)]
    value = getattr(node, "value", None)
    literals = getattr(getattr(value, "slice", None), "elts", [])
    items = value.keys if isinstance(value, ast.Dict) else literals
    texts = [str(item.value) for item in items if isinstance(item, ast.Constant)]
    # One that takes in another list is not whole.
    return texts if len(texts) == len(items) else []
