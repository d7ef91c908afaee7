"""The loader wrapper that `Run.batches` returns."""

from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any, Generic, TypeVar

from sysmon.client.event_sender import EventSender
from sysmon.client.once_logger import is_from_signal_handler
from sysmon.client.static_length import UnknownLengthError, get_attribute, get_length, is_streaming
from sysmon.protocol.limits import MAX_INTEGER

T = TypeVar("T")


def get_loader_totals(loader: Any) -> dict[str, int]:
    """Return the batch and sample counts of one iteration over `loader`, under their wire keys.

    It calls no user code, and omits a total that only user code could compute.
    """
    totals = {"batch": 0}
    try:
        batch_count = get_length(loader)
        if not 0 <= batch_count <= MAX_INTEGER:
            return totals
        totals["batches"] = batch_count
        batch_size = get_attribute(loader, "batch_size")
        if type(batch_size) is int:
            source = get_attribute(loader, "dataset" if is_streaming(loader) else "sampler")
            sample_count = min(get_length(source), batch_count * batch_size)
            if 0 <= sample_count <= MAX_INTEGER:
                totals["total_samples"] = sample_count
    except Exception as error:
        if not isinstance(error, UnknownLengthError) and is_from_signal_handler(error):
            raise
    return totals


class TimedLoader(Generic[T]):
    """Times the wait for each batch. It has the loader's length and attributes, and is as reusable."""

    def __init__(self, loader: Iterable[T], sender: EventSender) -> None:
        # Mangled names can't hide an attribute of the loader.
        self.__loader: Any = loader
        self.__sender = sender

    def __len__(self) -> int:
        return len(self.__loader)

    def __bool__(self) -> bool:
        return bool(self.__loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_TimedLoader__loader"), name)

    def __iter__(self) -> Iterator[T]:
        sender = self.__sender
        sender.send_event({"event": "tally", **get_loader_totals(self.__loader)})
        start_time = monotonic()
        is_first = True
        for batch in self.__loader:
            sender.add_data_wait(monotonic() - start_time, is_first=is_first)
            yield batch
            del batch  # Otherwise it would stay in memory while the next one loads.
            start_time = monotonic()
            is_first = False
