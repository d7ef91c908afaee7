"""Wraps a framework's functions."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from sysmon.instrumentation.context import context

Function = Callable[..., Any]
EndCallback = Callable[[BaseException | None], None]

_WRAPPER_PACKAGES = ("sysmon.instrumentation", "sysmon.instrumentation.pytorch", "sysmon.integrations")
_patched: set[tuple[Any, str]] = set()


def patch_attribute(owner: Any, name: str, create_wrapper: Callable[[Function], Function]) -> None:
    """Wrap a function of a module or class, once. Do nothing if `owner` itself doesn't define `name`."""
    original = vars(owner).get(name)
    if original is not None and (owner, name) not in _patched:
        _patched.add((owner, name))
        setattr(owner, name, wraps(original)(create_wrapper(original)))


def patch_class_tree(base: Any, patch_class: Callable[[Any], None]) -> None:
    """Apply `patch_class` to `base` and to each subclass, including those that are defined later."""
    pending = [base]
    while pending:
        patch_class(current := pending.pop())
        pending += current.__subclasses__()

    def patch_new_subclass(subclass: Any, /, **options: Any) -> None:
        super(base, subclass).__init_subclass__(**options)
        patch_class(subclass)

    base.__init_subclass__ = classmethod(patch_new_subclass)


def call_hook(hook: Function, *arguments: Any) -> None:
    """Call an adapter's hook, so that its failure stops the instrumentation and not the script."""
    try:
        hook(*arguments)
    except Exception as error:
        context.handle_failure(error)


def hide_wrapper_frames(error: BaseException) -> None:
    """Remove the wrappers from the top of a traceback. Since Python 3.11 a bare `raise` adds none back."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__package__", "") in _WRAPPER_PACKAGES:
        entry = entry.tb_next
    error.__traceback__ = entry


def bracket_calls(function: Function, begin: Callable[..., EndCallback | None]) -> Function:
    """`begin` receives each call's arguments. The callback that it returns receives the call's exception."""

    def call_bracketed(*arguments: Any, **options: Any) -> Any:
        end = begin(*arguments, **options) or (lambda error: None)
        try:
            result = function(*arguments, **options)
        except BaseException as error:
            end(error)
            hide_wrapper_frames(error)
            raise
        end(None)
        return result

    return call_bracketed


def begin_checkpoint(*_: object, **__: object) -> EndCallback | None:
    """Enter the `checkpoint` phase of this thread's training, unless an enclosing save already has."""
    thread = context.thread
    if thread.is_nested or context.has_failed:
        return None
    reporter = thread.reporter
    if adapter := context.get_adapter():
        call_hook(adapter.on_checkpoint)
    return reporter.end_checkpoint if reporter.begin_checkpoint() else None


def patch_checkpoint(owner: Any, name: str) -> None:
    """Report each call of a function as one `checkpoint` phase."""
    patch_attribute(owner, name, lambda save: bracket_calls(save, begin_checkpoint))
