"""`vllm-up completion`: a script for each shell, and the answers to what those scripts ask.

The scripts are not click's. Those run the program without arguments, which starts vLLM if an
earlier launcher is on PATH, and they break `--flag=value` in bash and lists with commas in fish.
"""

from collections.abc import Mapping, Sequence

import click
from click.shell_completion import split_arg_string

from vllm_up._commands.launcher import SUMMARIES, Context, find_command
from vllm_up._containers.client import find_client
from vllm_up._request.folders import cached_models, names_repository
from vllm_up._request.invocation import find_server, read_invocation, split_variables
from vllm_up._request.options import OPTIONS, PRINT, split_options

# Each word that may be typed, with its description.
Offers = dict[str, str]

# Each puts the line up to the cursor into the variable that `main` looks for. The answer has a word
# on each line, then a tab and its description. Without any, the shell completes a file's name.
_SCRIPTS = {
    "bash": """\
_vllm_up() {
    local word description
    COMPREPLY=()
    while IFS=$'\\t' read -r word description; do
        [[ $COMP_WORDBREAKS == *=* ]] && word=${word##*=}
        COMPREPLY+=("$word")
    done < <(_VLLM_UP_COMPLETE=${COMP_LINE:0:COMP_POINT} "$1" --version 2>/dev/null)
}
complete -o default -F _vllm_up vllm-up""",
    "zsh": """\
#compdef vllm-up
_vllm_up() {
    local -a offers
    local line="${words[1,CURRENT-1]} $PREFIX"
    offers=(${(f)"$(_VLLM_UP_COMPLETE=$line $words[1] --version 2>/dev/null)"})
    offers=("${(@)offers/$'\\t'/:}")
    offers=("${(@)offers%:}")
    _describe vllm-up offers || _files
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _vllm_up "$@"
else
    compdef _vllm_up vllm-up
fi""",
    "fish": """\
function _vllm_up
    set -lx _VLLM_UP_COMPLETE (commandline -cp | string join ' ')
    set -l program (commandline -opc)[1]
    set -l offers ($program --version 2>/dev/null)
    if set -q offers[1]
        printf '%s\\n' $offers
    else
        __fish_complete_path (commandline -ct)
    end
end
complete --command vllm-up --no-files --arguments '(_vllm_up)'""",
}


@click.command()
@click.argument("shell", type=click.Choice(list(_SCRIPTS)))
@click.pass_obj
def command(context: Context, shell: str) -> None:
    """Print the script that completes vllm-up's lines in a shell. Load it as that shell starts:

    \b
      eval "$(vllm-up completion bash)"   # in ~/.bashrc
      eval "$(vllm-up completion zsh)"    # in ~/.zshrc, after compinit
      vllm-up completion fish | source    # in ~/.config/fish/config.fish
    """
    context.reporter.show(_SCRIPTS[shell])


def answer(line: str, env: Mapping[str, str]) -> None:
    """Prints the words that may end `line`."""
    # The added letter makes a word of nothing, after a space.
    *before, last = split_arg_string(line.replace("\\\n", " ") + "x") or ["x"]
    typed = last[:-1]
    for word, description in _offers(before[1:], typed, env).items():
        if word.startswith(typed):
            click.echo(f"{word}\t{description.partition('. ')[0].removesuffix('.')}")


def _offers(before: Sequence[str], typed: str, env: Mapping[str, str]) -> Offers:
    words = split_variables(split_options(before)[1])[1]
    flag, equals, value = typed.partition("=")
    if equals:
        return {f"{flag}={each}": "" for each in _values(words, flag, value) or ()}
    if before and (values := _values(words, before[-1], typed)) is not None:
        return dict.fromkeys(values, "")
    if typed.startswith("-"):
        return _flags(words)
    match words:
        case ():
            return {**SUMMARIES, **_models(env)}
        case ("help",):
            return dict(SUMMARIES)
        case ("completion",):
            return dict.fromkeys(_SCRIPTS, "")
    is_model_next = words[-1] in ("serve", "plan", "doctor", "--model") or (
        words[0] == "plan" and (words[-1] == "--json" or "--machine" in words[-2:])
    )
    return _models(env) if is_model_next else {}


def _values(words: Sequence[str], flag: str, typed: str) -> list[str] | None:
    """The values that may follow a flag of ours, or None if it is none that takes a value."""
    if flag == "--machine" and "plan" in words[:1]:
        from vllm_up._machine.catalogue import CARDS

        return ["all", *(card.name for card in CARDS)]
    option = next((each for each in OPTIONS if each.flag == flag and each.metavar), None)
    if option is None:
        return None
    if option.names:
        *listed, _begun = typed.split(",")
        return [",".join([*listed, name]) for name in option.names if name not in listed]
    choices = option.metavar.split("|")
    # Where a size or a folder may stand too, `off` is not put in unasked.
    return [each for each in choices if each.islower() and (typed or option.metavar.islower())]


def _flags(words: Sequence[str]) -> Offers:
    ours = {option.flag: option.help for option in OPTIONS}
    match words:
        case ():
            return {"--help": "", "--version": "", PRINT: "", **ours}
        case ("run",):
            return {**_options_of("run"), **ours}
        case ("run", *_program):
            return {}
        case ("plan", *_line):
            return {**_engine_flags(), **_options_of("plan"), **ours}
        case (name, *_rest) if name in SUMMARIES and name != "serve":
            return _options_of(name)
    if find_client(words) is not None:
        return {PRINT: "", **ours}
    is_server = read_invocation(words) is not None or find_server(words) is not None
    return {**_engine_flags(), **ours} if is_server else {}


def _options_of(name: str) -> Offers:
    found = find_command(name)
    options = [each for each in found.params if isinstance(each, click.Option)] if found else []
    return {flag: each.help or "" for each in options for flag in each.opts} | {"--help": ""}


def _engine_flags() -> Offers:
    """Those of the newest release, since to ask the installed one would take too long."""
    from vllm_up._engine.features import NEWEST_RELEASE
    from vllm_up._engine.flags import flags_of

    return dict.fromkeys(sorted(flags_of(NEWEST_RELEASE)), "")


def _models(env: Mapping[str, str]) -> Offers:
    """Those in the cache. A folder there with any other name must not be typed into a shell."""
    return dict.fromkeys(filter(names_repository, cached_models(env)), "")
