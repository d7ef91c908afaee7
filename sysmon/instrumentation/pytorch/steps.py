"""Matches a training's batches and backward passes to its optimizer steps."""

from collections import Counter
from typing import Any

from sysmon.instrumentation.pytorch.accumulation import BackwardPass, LossReporter, count_terms
from sysmon.instrumentation.pytorch.loader_iteration import LoaderIteration
from sysmon.instrumentation.pytorch.training import Training

# More unused batches than this at the first step were skipped, as in resuming, and not prefetched.
_MAX_LOOKAHEAD = 8


class StepCounter:
    """Counts the steps of one training. The loop detector's fast path shares these attributes."""

    def __init__(self, training: Training) -> None:
        self.passes: list[BackwardPass] = []  # Since the last optimizer step.
        self.has_new_batch = False
        self.stepped_ids: set[int] = set()  # The optimizers that have taken part in the current step.
        self.loss_reporter: LossReporter | None = None  # The one that was used last.
        self.last_sizes: list[int | None] = [None]  # Of the batches in the latest step.
        self._training = training
        self._previous_optimizer_count = 1

    @property
    def is_step_complete(self) -> bool:
        return not self.passes and len(self.stepped_ids) >= self._previous_optimizer_count

    def count_pending_batches(self) -> int:
        """Return how many batches the pending backward passes have used."""
        return max(Counter(backward_pass.site for backward_pass in self.passes).values(), default=0)

    def is_new_step(self, optimizer: Any) -> bool:
        """Several optimizers on one batch make one step. A call with no new gradients makes none."""
        if self.has_new_batch or not self.stepped_ids:
            return True
        has_gradients = bool(self.passes) or not self._training.has_backward_pass
        return id(optimizer) in self.stepped_ids and has_gradients

    def add_optimizer_step(self, optimizer: Any, source: LoaderIteration | None) -> None:
        """`source` is the iteration that the step's batches came from."""
        is_new_step = self.is_new_step(optimizer)
        samples = self._report_passes(
            id(optimizer), source if is_new_step else None, is_new_step, is_step=True
        )
        if is_new_step:
            self._previous_optimizer_count = len(self.stepped_ids) or 1
            self.stepped_ids = set()
            self.has_new_batch = False
            self._training.reporter.step += 1
            self._training.reporter.add_step(samples)
        self.stepped_ids.add(id(optimizer))

    def flush(self, source: LoaderIteration | None) -> None:
        """Report the backward passes that an epoch leaves for a later step, or for none."""
        self._training.flush_losses()
        is_first = True
        while self.passes:
            optimizer_id = self._training.select_optimizer_id(self.passes[0].optimizer_ids)
            samples = self._report_passes(optimizer_id, source if is_first else None, is_first, is_step=False)
            self._training.reporter.add_samples(samples)
            is_first = False

    def _report_passes(
        self, optimizer_id: int, source: LoaderIteration | None, is_first: bool, *, is_step: bool
    ) -> int | None:
        """Report the pending losses of one optimizer, and return the samples that they took from `source`."""
        passes = [
            backward_pass for backward_pass in self.passes if _reaches_optimizer(backward_pass, optimizer_id)
        ]
        self.passes = [
            backward_pass
            for backward_pass in self.passes
            if not _reaches_optimizer(backward_pass, optimizer_id)
        ]
        loss_reporter = None
        term_count = 1
        if passes:
            loss_reporter = self._training.get_loss_reporter(optimizer_id, is_first_in_step=is_first)
            term_count = self._count_terms(passes, loss_reporter, source)
        sizes = _pop_batch_sizes(source, len(passes) // term_count, is_step) if source else []
        self.last_sizes = sizes or self.last_sizes
        for index, backward_pass in enumerate(passes):
            backward_pass.samples = self.last_sizes[min(index // term_count, len(self.last_sizes) - 1)]
        if loss_reporter:
            loss_reporter.report_passes(self._training.reporter, passes, term_count, is_step=is_step)
            self.loss_reporter = loss_reporter
        known_sizes = [size for size in sizes if size is not None]
        return sum(known_sizes) if known_sizes else None

    def _count_terms(
        self, passes: list[BackwardPass], loss_reporter: LossReporter, source: LoaderIteration | None
    ) -> int:
        if len(passes) < 2 or (term_count := count_terms(passes)) == 1:
            return 1
        # With `no_sync`, the last micro-batch has a line of its own, but also a batch of its own.
        if source and source.is_direct and len(source.unused_sizes) - (source.lookahead or 0) >= len(passes):
            return 1
        if loss_reporter.has_terms is None:
            divisor = passes[0].loss.divisor
            loss_reporter.has_terms = type(divisor) is not float or round(divisor, 3) != len(passes)
        return term_count if loss_reporter.has_terms else 1


def _reaches_optimizer(backward_pass: BackwardPass, optimizer_id: int) -> bool:
    return not backward_pass.optimizer_ids or optimizer_id in backward_pass.optimizer_ids


def _pop_batch_sizes(source: LoaderIteration, micro_batch_count: int, is_step: bool) -> list[int | None]:
    """Remove and return the sizes of the batches that `micro_batch_count` backward passes used."""
    unused = source.unused_sizes
    count = micro_batch_count or (len(unused) if source.is_direct else 1)
    surplus = len(unused) - count
    if source.lookahead is None and is_step:
        is_skipping = surplus > (1 if source.is_direct else _MAX_LOOKAHEAD) and not source.is_exhausted
        source.lookahead = 0 if is_skipping else max(surplus, 0)
    else:
        is_skipping = source.is_direct
    surplus = 0 if source.is_exhausted or source.lookahead is None else surplus - source.lookahead
    for _ in range(surplus if is_skipping else 0):  # The script's `continue` passed over these.
        unused.popleft()
    if not is_skipping:  # The script joined several batches for one pass.
        count += max(surplus, 0)
    return [unused.popleft() for _ in range(min(count, len(unused)))]
