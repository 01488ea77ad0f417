"""What a run does about a spike: it warns, takes the step again with the next batch, or goes back to a checkpoint."""

import math

from primus.errors import RunFailure, counted
from primus.runs.result import read_result
from primus.training.engine import Engine, StepResult
from primus.worker.checkpoint.restoring import roll_back
from primus.worker.checkpoint.saving import Saver
from primus.worker.monitor.health import Watch
from primus.worker.rank import Rank

_WARNINGS = 10
_DIVERGED = "The run diverged"
_CALMER = "Lower optimizer.lr, or warm up for longer"


class Recovery:
    """The handler of spikes, as `health.on_spike` asks. Every rank makes each call."""

    def __init__(self, rank: Rank, engine: Engine, saver: Saver, watch: Watch) -> None:
        self._rank, self._engine, self._saver, self.watch = rank, engine, saver, watch
        self._settings, self._warnings, self._spiked_at = rank.config.health, 0, -1
        if self._settings.on_spike != "warn":
            engine.accepts = lambda loss, norm: not self.watch.spike_in(loss, norm, self._settings)
        if rank.world.rank == 0:  # a requeued job would otherwise keep the verdict of its last stop
            notes = [note for note in read_result(rank.folder).notes if not note.startswith(_DIVERGED)]
            rank.update_result(spikes=watch.spikes, diverged=False, notes=notes)

    def steps_done_after(self, step: int, result: StepResult) -> int:
        """Judges a step, and returns how many steps are now done. That is fewer if it was skipped or rolled back."""
        what = self.watch.spike_in(result.loss, result.grad_norm, self._settings)
        if what and self._settings.on_spike != "warn":
            return self._recover(step, what)
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            raise RunFailure(
                f"training diverged at step {step}: {what}. {_CALMER}; health.on_spike=skip passes over a batch."
            )
        if what:
            self._warn(step, what)
        had_diverged = self.watch.has_diverged
        self.watch.add_step(result.loss, result.grad_norm)
        if self.watch.has_diverged and not had_diverged:
            self._rank.say(f"The run is diverging at step {step}: {self.watch.describe_divergence()}.", "warning")
        return step

    def conclude(self) -> None:
        """Marks the result as diverged if the loss has not settled by the end."""
        if self.watch.has_diverged:
            self._rank.update_result(diverged=True)
            self._rank.note(f"{_DIVERGED}: {self.watch.describe_divergence()}, and has not settled. {_CALMER}")

    def _warn(self, step: int, what: str) -> None:
        """Records a spike and warns of it. Spikes in consecutive steps count as one."""
        is_new, self._spiked_at = step > self._spiked_at + 1, step
        if not is_new:
            return
        self._record(step, what, "warned")
        self._warnings += 1
        if self._warnings <= _WARNINGS:
            rest = " Later ones are only listed in result.json." if self._warnings == _WARNINGS else ""
            offer = " health.on_spike=skip or rollback would pass over it." if self._warnings == 1 else ""
            self._rank.say(f"A spike at step {step}: {what}.{offer}{rest}", "warning")

    def _recover(self, step: int, what: str) -> int:
        """Skips the step or rolls back, and returns the steps done. Past `health.max_recoveries` the run fails."""
        rank, limit = self._rank, self._settings.max_recoveries
        self._saver.wait()
        saved = rank.world.gather(rank.folder.saved_steps() if rank.world.rank == 0 else [])[0]
        goes_back = self._settings.on_spike == "rollback" and saved
        if self.watch.recoveries >= limit:
            if not goes_back and rank.config.checkpoint.every and step - 1 not in (0, *saved):
                rank.recorder.flush()
                self._saver.save(step - 1, self.watch)
            raise RunFailure(
                f"a spike at step {step} ({what}) follows {counted(limit, 'other')} that were passed over. "
                f"{_CALMER}; or resume with a larger health.max_recoveries."
            )
        self.watch.recoveries += 1
        count = f"{self.watch.recoveries} of at most {limit}"
        if not goes_back:
            self._record(step, what, "skipped")
            rank.say(f"A spike at step {step}: {what}. Its batch is passed over ({count}).", "warning")
            return step - 1
        rank.watchdog.expect(f"rolling back from step {step}", slow=True)
        back_at, then = roll_back(rank, self._engine)
        self.watch = self.watch.with_steps_of(then)
        rank.recorder.roll_back(back_at)
        self._record(step, what, "rolled back", to_step=back_at)
        passed = f"without the batches of the {counted(step - back_at, 'step')} since"
        rank.say(f"A spike at step {step}: {what}. Back at step {back_at}, {passed} ({count}).", "warning")
        return back_at

    def _record(self, step: int, what: str, action: str, **more: int) -> None:
        self.watch.add_spike(step, what, action, **more)
        self._rank.update_result(spikes=self.watch.spikes)
