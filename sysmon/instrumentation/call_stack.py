"""Finds the loops that enclose the current call, and the script's own epoch number."""

import dis
import inspect
import re
import sys
from bisect import bisect_left
from itertools import pairwise
from operator import index
from types import CodeType, FrameType
from typing import Any, NamedTuple

# Only the target of a `for` statement counts: elsewhere `epoch` is as likely to be the number of epochs.
_EPOCH_VARIABLE = re.compile(
    r"(?i)_*((i|n|id|idx|cur|curr|current)_?)?(epoch|epo|ep)_?(i|id|idx|index|no|num|number)?"
)
# These packages stand between a training loop and the calls that are observed.
_LIBRARY_PREFIXES = ("sysmon.", "torch.", "torchdata.", "accelerate.", "deepspeed.", "tqdm.", "rich.")
_FOR_ITER = dis.opmap["FOR_ITER"]
_CACHED_CODE_OBJECTS = 256
_MAX_EPOCH = 2**53  # The limit of integers on the wire.

CallSite = tuple[int, ...]  # For each of some frames, the id of its code and a position in it.


class Loop(NamedTuple):
    code: CodeType
    offset: int
    first_line: int
    last_line: int
    epoch_variable: str | None
    local_names: tuple[str, ...] | None  # Of the function. None in a module or a class body.


class CallStack(NamedTuple):
    """The script's part of the stack. It references no frame, which would keep local variables alive."""

    sites: tuple[CallSite, ...]  # Innermost first.
    loops: tuple[Loop, ...]  # Innermost first, without the loop that is fetching its next item.
    is_in_for_statement: bool  # A `for` statement is fetching its next item, possibly in a generator.
    is_direct: bool  # That statement is not in a generator or comprehension, so its body uses the item.
    epoch_loop: Loop | None
    epoch: int | None  # It must stay last.


_loops_by_code: dict[int, tuple[CodeType, tuple[Loop, ...]]] = {}


def capture_call_stack() -> CallStack:
    sites: list[CallSite] = []
    loops: list[Loop] = []
    is_in_for_statement = is_direct = False
    epoch_loop = epoch = None
    for frame in _list_script_frames():
        code = frame.f_code
        offset = frame.f_lasti
        if not sites:
            is_in_for_statement = code.co_code[offset] == _FOR_ITER
            is_collecting = code.co_flags & inspect.CO_GENERATOR or code.co_name == "<listcomp>"
            is_direct = is_in_for_statement and not is_collecting
        line = frame.f_lineno or 0
        sites.append((id(code), line))  # The offset of a built-in's call changes when it is specialized.
        for loop in _get_loops(code):
            if offset > loop.offset and loop.first_line <= line <= loop.last_line:
                loops.append(loop)
                if loop.epoch_variable and epoch is None:
                    epoch = _read_epoch(frame, loop)
                    epoch_loop = None if epoch is None else loop
    return CallStack(tuple(sites), tuple(loops), is_in_for_statement, is_direct, epoch_loop, epoch)


class StackMatcher:
    """Recognizes a call from the same lines as `stack`, always made through the same library frames.

    It takes a third of the time of `capture_call_stack`, because it creates no object for those frames.
    """

    def __init__(self, stack: CallStack) -> None:
        self.stack = stack
        self._positions: list[tuple[int, CodeType, int]] = []  # Each script frame's depth, code and offset.

    def match_stack(self) -> CallStack | None:
        """Return the current stack, with its epoch number, if it has the same lines."""
        stack = self.stack
        epoch = None
        epoch_loop = stack.epoch_loop
        for depth, code, offset in self._positions or self._find_positions():
            try:
                frame = sys._getframe(depth)
            except ValueError:
                return None
            if frame.f_code is not code or frame.f_lasti != offset:
                self._positions = []  # Specialization moves the offset of a built-in's call once.
                return None
            if epoch_loop and epoch is None and code is epoch_loop.code:
                epoch = _read_epoch(frame, epoch_loop)
        if not self._positions:
            return None
        return stack if epoch == stack.epoch else tuple.__new__(CallStack, (*stack[:-1], epoch))

    def _find_positions(self) -> list[tuple[int, CodeType, int]]:
        frames = _list_script_frames()
        if tuple((id(frame.f_code), frame.f_lineno) for frame in frames) == self.stack.sites:
            depth = 0
            current = sys._getframe(1)
            for frame in frames:
                while current is not frame and current.f_back:
                    depth = depth + 1
                    current = current.f_back
                self._positions.append((depth, frame.f_code, frame.f_lasti))
        return self._positions


def is_break_before_any_call(for_site: CallSite) -> bool:
    """Return whether the script is leaving the `for` statement at `for_site` with its last item unused."""
    frames = _list_script_frames(1)
    if not frames or id(code := frames[0].f_code) != for_site[0]:
        return False
    offset = frames[0].f_lasti
    start = next((loop.offset for loop in _get_loops(code) if loop.first_line == for_site[1]), offset)
    names = [
        instruction.opname
        for instruction in dis.get_instructions(code)
        if start < instruction.offset <= offset
    ]
    return bool(names) and names[-1] == "POP_TOP" and not any("CALL" in name for name in names)


def find_statement() -> CallSite:
    """Return the script's innermost line, in the form of `CallStack.sites`."""
    frames = _list_script_frames(1)
    return (id(frames[0].f_code), frames[0].f_lineno or 0) if frames else ()


def find_call_site() -> tuple[CallSite, CodeType | None]:
    """Return the script's two innermost sites, so that a shared helper's callers differ, and its code."""
    frames = _list_script_frames(2)
    site: CallSite = ()
    for frame in frames:
        site += id(frame.f_code), frame.f_lasti
    return site, frames[0].f_code if frames else None


def _list_script_frames(max_count: int = sys.maxsize) -> list[FrameType]:
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(2)
    while frame and len(frames) < max_count:
        module_name = frame.f_globals.get("__name__")
        if type(module_name) is not str or not module_name.startswith(_LIBRARY_PREFIXES):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _get_loops(code: CodeType) -> tuple[Loop, ...]:
    """The cache is keyed by id, because hashing a code object reads all its constants."""
    if (entry := _loops_by_code.get(id(code))) is None:
        if len(_loops_by_code) >= _CACHED_CODE_OBJECTS:
            _loops_by_code.clear()
        entry = _loops_by_code[id(code)] = code, _find_loops(code)  # The reference keeps the id valid.
    return entry[1]


def _find_loops(code: CodeType) -> tuple[Loop, ...]:
    """Return the `for` and `while` loops of `code`, each before the loops that enclose it."""
    instructions = [
        instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"
    ]
    offsets = [instruction.offset for instruction in instructions]
    ends: dict[int, int] = {}  # The offset at which each loop ends, by the offset at which it starts.
    variables: dict[int, str] = {}
    for instruction, following in pairwise(instructions):
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # Exception handlers are compiled to the end, and jump backward without being loops.
        if instruction.opname == "FOR_ITER":
            ends[instruction.offset] = instruction.argval - 1
            name = following.argval[0] if type(following.argval) is tuple else following.argval
            if following.opname.startswith("STORE_") and _EPOCH_VARIABLE.fullmatch(str(name)):
                variables[instruction.offset] = name
        elif "JUMP" in instruction.opname and instruction.argval < instruction.offset:
            # The jump may land on the EXTENDED_ARG prefix of the loop's first instruction.
            start = offsets[bisect_left(offsets, instruction.argval)]
            ends[start] = max(ends.get(start, 0), instruction.offset)
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    local_names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if is_function else None
    loops = []
    for start in sorted(ends, reverse=True):
        lines = [
            line for first, end, line in code.co_lines() if line and end > start and first <= ends[start]
        ]
        if lines:
            loops.append(Loop(code, start, min(lines), max(lines), variables.get(start), local_names))
    return tuple(loops)


def _read_epoch(frame: FrameType, loop: Loop) -> int | None:
    _, _, _, _, name, local_names = loop
    variables = frame.f_locals
    is_dict = type(variables) is dict
    if name is None or (local_names is None and not is_dict):  # A class body may have its own mapping.
        return None
    value: Any = variables[name] if name in variables else frame.f_globals.get(name)
    # Before Python 3.13, `f_locals` is a snapshot that would keep the function's tensors alive. The three
    # references are the frame's, `variables` and the argument; with more, the script called `locals()`.
    if local_names and is_dict and sys.getrefcount(variables) <= 3:
        for local_name in local_names:
            variables.pop(local_name, None)
    value_type = type(value)
    if value_type is int:
        return value if -_MAX_EPOCH < value < _MAX_EPOCH else None
    if value_type.__module__ == "numpy" and "int" in value_type.__name__:
        return index(value) if abs(value) < _MAX_EPOCH else None
    return None
