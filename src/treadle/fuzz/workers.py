"""Runs each kernel in a worker process, which is replaced if it hangs or dies, or if its GPU context is spoilt."""

from __future__ import annotations

from pathlib import Path

from treadle.fuzz.kernel import RandomKernel
from treadle.fuzz.trial import Outcome, attempt
from treadle.support.workers import Pool, WorkerDied

NO_ANSWER, DIED = "no answer", "the process died"


class Workers:
    """For any number of threads: each takes an idle worker, or starts one."""

    def __init__(self, folder: Path, on_gpu: bool, seconds: float) -> None:
        self.folder, self.on_gpu, self.seconds = folder, on_gpu, seconds
        self.pool = Pool(spoils=lambda outcome: outcome.fault.startswith("DriverError"))
        self.closed = False

    def attempt(self, kernel: RandomKernel, target: str) -> Outcome:
        if self.closed:
            raise InterruptedError("the run has been stopped")
        job = self.pool.submit(attempt, kernel, self.folder, target, self.on_gpu)
        try:
            return job.result(self.seconds)
        except TimeoutError:
            job.cancel()
            return Outcome(NO_ANSWER, f"the process gave none in {self.seconds:g} seconds")
        except WorkerDied as error:
            return Outcome(DIED, str(error))
        except Exception as error:  # as when the kernel's script cannot be run
            return Outcome(type(error).__name__, str(error))

    def close(self) -> None:
        """Ends the attempts that are under way, too."""
        self.closed = True
        self.pool.stop()
