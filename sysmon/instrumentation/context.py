"""The instrumentation's state: one context for the process, and one state for each thread."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from sysmon.client.once_logger import OnceLogger, is_from_signal_handler
from sysmon.client.run import Run, registry
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.training_reporter import TrainingReporter

# A finished training's run stays open this long for a final evaluation, while other threads train.
# It is half the shortest stall timeout, so the idle run is closed before it can be reported as stalled.
_IDLE_RUN_SECONDS = 5.0


class ThreadState:
    """Each thread trains on its own, so it has its own adapter and reporter."""

    def __init__(self, context: InstrumentationContext) -> None:
        self._context = context
        self.is_nested = False  # An observed call is in progress, so calls inside it are not observed.
        self.is_creating_run = False
        self.optimizer_depth = 0  # An optimizer's `step` may call another optimizer's.
        self.has_optimizer_stepped = False
        self.has_loss_origin = False  # A library or a scaler has stored the loss that it was given.
        self.is_in_backward = False
        self.optimizers_in_backward: list[Any] = []  # Those that gradient hooks have stepped during the pass.
        self.reset()

    def reset(self) -> None:
        self.reporter = TrainingReporter(self._context.acquire_run)
        # The `FrameworkAdapter` that receives PyTorch's events. Without one they go to the default.
        self.adapter: Any = None
        self.default_adapter: Any = None
        # A framework's latest `LoaderIteration`s. On its adapter they would prevent pickling.
        self.new_iterations: list[Any] = []


class _ThreadLocals(threading.local):
    """One attribute, because each access to a thread-local costs several times that of a plain one."""

    def __init__(self, context: InstrumentationContext) -> None:
        self.state = ThreadState(context)
        context.threads.set(self.state, True)


class InstrumentationContext:
    def __init__(self) -> None:
        self.is_auto_attach_disabled = bool(registry.open_runs)  # The script reports its training itself.
        self.has_failed = False
        self.create_default_adapter: Callable[[], Any] | None = None
        self.threads: IdentityMap[bool] = IdentityMap()  # The keys are the live `ThreadState`s.
        self.locals = _ThreadLocals(self)
        self.reporters: list[TrainingReporter] = []  # Those with an open run.
        self._created_run_ids: set[int] = set()
        self._logger = OnceLogger()
        registry.observers.append(self)
        os.register_at_fork(after_in_child=lambda: self.thread.reset())

    @property
    def thread(self) -> ThreadState:
        return self.locals.state

    def get_adapter(self) -> Any:
        """Return the adapter that should observe this thread's next PyTorch call, or None."""
        thread = self.locals.state
        if thread.is_nested or self.has_failed:
            return None
        if thread.adapter is None and self.create_default_adapter:
            thread.default_adapter = thread.default_adapter or self.create_default_adapter()
            thread.adapter = thread.default_adapter
        if thread.adapter is None or (thread.adapter.is_automatic and self.is_auto_attach_disabled):
            return None
        return thread.adapter

    def acquire_run(self, reporter: TrainingReporter, name: str | None, script_run: Run | None) -> Run:
        """Return `script_run` or a new run, and notify `reporter` when it closes."""
        if reporter not in self.reporters:
            self.reporters.append(reporter)
        if script_run:
            return script_run
        self.thread.is_creating_run = True
        try:
            return Run(name)
        finally:
            self.thread.is_creating_run = False

    def transfer_run(self, source: TrainingReporter) -> None:
        """Continue in this thread a run that another thread began."""
        target = self.thread.reporter
        target.close_run()
        target.move_run_from(source)
        self.reporters = [target if reporter is source else reporter for reporter in self.reporters]

    def find_script_run(self) -> Run | None:
        """Return the newest open run that the script created."""
        runs = reversed(list(registry.open_runs.values()))
        return next((run for run in runs if id(run) not in self._created_run_ids), None)

    def close_idle_runs(self) -> None:
        """Close the runs of other threads whose training is over."""
        deadline = monotonic() - _IDLE_RUN_SECONDS
        for reporter in list(self.reporters):
            if reporter is self.thread.reporter or reporter.last_work_time > deadline:
                continue
            if not reporter.thread.is_alive() or reporter.is_training_over():
                reporter.close_run()

    def handle_failure(self, error: Exception) -> None:
        """Stop all instrumentation after a hook raised. Open epochs end, since nothing would update them."""
        if is_from_signal_handler(error):
            raise error
        self.has_failed = True
        self._logger.warn_once(
            "hook", f"a hook failed with {error!r}. Training continues; only resources are recorded."
        )
        for reporter in list(self.reporters):
            reporter.before_close = None
            reporter.is_steady = False
            reporter.end_epoch()

    def on_run_opened(self, run: Run) -> None:
        """`registry` calls this for a new run, and for each inherited run in a forked child."""
        if self.thread.is_creating_run:
            self._created_run_ids.add(id(run))
        elif inheritors := [reporter for reporter in self.reporters if reporter.run is run]:
            for reporter in inheritors:
                reporter.detach_run()
                self.reporters.remove(reporter)
        elif id(run) not in self._created_run_ids and not self.is_auto_attach_disabled:
            self.is_auto_attach_disabled = True
            for reporter in list(self.reporters):
                reporter.close_run()

    def on_run_closing(self, run: Run, error: BaseException | None) -> None:
        """`registry` calls this before the run's last event."""
        self._created_run_ids.discard(id(run))
        for reporter in [reporter for reporter in self.reporters if reporter.run is run]:
            self.reporters.remove(reporter)
            reporter.finish_run(error)


context = InstrumentationContext()
