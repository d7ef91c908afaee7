"""One iteration over a PyTorch loader."""

from collections import deque
from time import monotonic
from typing import Any, Literal, NamedTuple
from weakref import ref

from torch.utils.data import default_collate

from sysmon.client.timed_loader import get_loader_totals
from sysmon.instrumentation.batch_size import count_samples
from sysmon.instrumentation.call_stack import CallSite, CallStack, is_break_before_any_call
from sysmon.instrumentation.identity_map import IdentityMap
from sysmon.instrumentation.pytorch.loss import hide_from_overrides
from sysmon.protocol.json_values import JsonObject

# Bounds the memory for a loader that nothing trains on, such as one that a background thread reads.
MAX_BUFFERED_BATCHES = 4096
# Epochs of milliseconds reuse a loader's settings for this long. That is less than the daemon's interval,
# so a loader whose length changes shows a stale total in at most one snapshot.
_REUSE_SECONDS = 0.5
# Reading the settings takes about 0.3 ms, which is under 1% of an epoch that is longer than this.
_SHORT_EPOCH_SECONDS = 0.05
_ITERABLE_DATASET = 1  # `_DatasetKind.Iterable`


class BatchFetch(NamedTuple):
    start_time: float
    seconds: float
    samples: int | None
    is_first: bool


class _LoaderSettings(NamedTuple):
    totals: JsonObject
    is_finite: bool
    has_index_batches: bool
    expected_size: int | None  # The batch size, if a custom `collate_fn` decides the batch's shape.


class LoaderIteration:
    """It references neither the loader nor the iterator strongly, so it keeps no worker process alive.

    `loader` is what the script iterates, and `data_loader` the `DataLoader` that it is or wraps.
    """

    def __init__(self, loader: Any, data_loader: Any, iterator: Any) -> None:
        self.loader = ref(loader)
        self.iterator = ref(iterator)
        self.opening_seconds = 0.0  # Starting the workers counts toward the wait for the first batch.
        self.fetch_count = 0
        self.is_exhausted = False
        self.end_time: float | None = None  # When it was exhausted or left.
        self.is_superseded = False  # Its persistent iterator was reset for another iteration.
        self.index_counts: deque[int | None] = deque(maxlen=MAX_BUFFERED_BATCHES)  # Of the requested batches.

        self.is_batch_first: bool | None = None  # Known after the first batch.
        self.settings_read_time = self.settings_reuse_time = now = monotonic()
        self.opening_site: CallSite = ()  # The line that created the iterator.
        previous = _latest_iterations.by_id.get(id(loader))
        if (
            previous
            and now - previous.settings_read_time < _REUSE_SECONDS
            and now - previous.settings_reuse_time < _SHORT_EPOCH_SECONDS
        ):
            previous.settings_reuse_time = now
            self.settings: _LoaderSettings = previous.settings
            self.opening_site = previous.opening_site
        else:
            settings = _read_settings(loader, data_loader)
            is_unchanged = previous is not None and previous.settings == settings
            self.settings = previous.settings if previous and is_unchanged else settings
            _latest_iterations.set(loader, self)
        self.has_index_batches = self.settings.has_index_batches
        self.is_finite = self.settings.is_finite

        # The loop detector's state.
        self.role: Literal["train", "secondary", "evaluate"] | None = None
        self.stack: CallStack | None = None  # At the first fetch.
        self.fetches: deque[BatchFetch] = deque(maxlen=MAX_BUFFERED_BATCHES)  # Not reported yet.
        self.unused_sizes: deque[int | None] = deque(maxlen=MAX_BUFFERED_BATCHES)  # Not trained on yet.
        self.lookahead: int | None = None  # How many batches the script fetches before it needs them.

    @property
    def is_abandoned(self) -> bool:
        return not self.is_exhausted and (self.is_superseded or self.iterator() is None)

    @property
    def is_direct(self) -> bool:
        return self.stack is not None and self.stack.is_direct

    @property
    def is_for_statement(self) -> bool:
        """Whether it is a plain `for batch in loader`, whose iterator ends with the statement."""
        return self.stack is not None and self.stack.is_direct and self.stack.sites[0] == self.opening_site

    @property
    def is_looped_over(self) -> bool:
        """A lone `next(iter(loader))` is usually just a look at the data."""
        return self.stack is not None and self.stack.is_in_for_statement

    def watch_for_break(self) -> None:
        """A `break` releases the iterator at once. Note when, and drop a batch that it left unused."""
        if (iterator := self.iterator()) is not None and self.is_direct:
            self.iterator = ref(iterator, self._handle_release)

    def _handle_release(self, _: object) -> None:
        if self.is_exhausted or self.role in ("train", "secondary") or not self.stack:
            return
        self.end_time = monotonic()
        if self.fetches and is_break_before_any_call(self.stack.sites[0]):
            self.end_time = self.fetches.pop().start_time

    def get_totals(self) -> JsonObject:
        return dict(self.settings.totals)

    def measure_batch(self, batch: Any) -> int | None:
        """Count the samples of a batch whose indices are unknown."""
        samples = count_samples(batch)
        if self.is_batch_first is None:
            # A custom `collate_fn` may put another dimension first, such as the sequence length.
            self.is_batch_first = self.settings.expected_size in (None, samples)
        return samples if self.is_batch_first else None


_latest_iterations: IdentityMap[LoaderIteration] = (
    IdentityMap()
)  # By loader: the last that read its settings.


def _read_settings(loader: Any, data_loader: Any) -> _LoaderSettings:
    attributes = _get_attributes(data_loader)
    is_streaming = attributes.get("_dataset_kind") == _ITERABLE_DATASET
    has_index_batches = not is_streaming and attributes.get("batch_sampler") is not None
    expected_size = None if attributes.get("collate_fn") is default_collate else attributes.get("batch_size")
    with hide_from_overrides():
        return _LoaderSettings(
            get_loader_totals(loader), has_length(loader), has_index_batches, expected_size
        )


def has_length(loader: Any) -> bool:
    """Return whether `len(loader)` is defined, without calling it."""
    attributes = _get_attributes(loader)
    attributes = _get_attributes(attributes.get("base_dataloader")) or attributes  # accelerate wraps it.
    if "_dataset_kind" not in attributes:
        return _is_sized(loader)
    if attributes["_dataset_kind"] == _ITERABLE_DATASET:
        dataset = attributes["dataset"]
        is_shard = type(dataset).__name__ == "IterableDatasetShard"
        return _is_sized(_get_attributes(dataset)["dataset"] if is_shard else dataset)
    batch_sampler = attributes["batch_sampler"]
    return _is_finite_order(attributes["sampler"] if batch_sampler is None else batch_sampler)


def _get_attributes(instance: object) -> dict[str, Any]:
    """Bypass a `__getattribute__` or `__getattr__` of the script's."""
    try:
        return dict(object.__getattribute__(instance, "__dict__"))
    except AttributeError:
        return {}


def _is_sized(instance: object) -> bool:
    return any("__len__" in vars(base) for base in type(instance).__mro__)


def _is_finite_order(order: object) -> bool:
    """A batch sampler has a length even if the sampler that it wraps is endless."""
    inner = _get_attributes(order).get("sampler")
    return _is_sized(order) and (inner is None or _is_sized(inner))
