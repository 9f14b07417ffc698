"""The launcher's own failures and exit codes."""

import errno

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_NO_FIT = 75
EXIT_NO_RETRY = 78
EXIT_NOT_EXECUTABLE = 126
EXIT_NOT_FOUND = 127


class LauncherError(Exception):
    """An expected failure: its message is one line that names the cause."""

    exit_code = EXIT_NO_RETRY


class UsageError(LauncherError):
    """One of our own options or commands is wrong."""

    exit_code = EXIT_USAGE


class ConfigError(LauncherError):
    """The file named by `--config` cannot be used."""


class EngineMissingError(LauncherError):
    """There is no vLLM to start."""

    exit_code = EXIT_NOT_FOUND


class SpawnError(LauncherError):
    """The system refused to execute a program."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program!r}: {error.strerror}")
        self.exit_code = EXIT_NOT_FOUND if error.errno == errno.ENOENT else EXIT_NOT_EXECUTABLE


class StateError(LauncherError):
    """A file of remembered state cannot be used. Callers turn it into a warning."""


class ProbeError(LauncherError):
    """A probe crashed, hung or gave no answer. Callers turn it into a warning."""


class UnobservedError(LauncherError):
    """`--up-observe` could not be prepared, which is no reason for vLLM not to run."""


class StoppedError(LauncherError):
    """A stop signal arrived while no engine was running."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("stopped before vLLM was ready")
        self.exit_code = 128 + signal_number
