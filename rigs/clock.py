"""The clock of a simulated machine, for tests in which a real launcher only waits."""

from rigs.process import wait_for
from rigs.simulation import SIM


class Clock:
    """It runs as usual until it is told to skip. Make it before anything is started."""

    def __init__(self, sim):
        self._path, self._skipped_s = sim.folder / "skipped_s", 0
        self.skip(0)
        (sim.folder / "site/sitecustomize.py").symlink_to(SIM / "skipping_clock.py")

    def skip(self, seconds):
        self._skipped_s += seconds
        scratch = self._path.with_suffix(".new")
        scratch.write_text(str(self._skipped_s))
        scratch.replace(self._path)

    def skip_until(self, condition):
        """Skips a second at each look, so it does not matter just when the wait begins."""

        def look():
            if not (result := condition()):
                self.skip(1)
            return result

        return wait_for(look, timeout_s=120)
