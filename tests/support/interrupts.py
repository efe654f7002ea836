"""Ctrl-C at each place in turn, as Jupyter's stop button may deliver it."""

import functools
import sys
from pathlib import Path

import cukern

_PACKAGE = str(Path(cukern.__file__).parent)
# Where the standard library holds locks of its own.
_THREADING = ("threading.py", "thread.py", "_base.py", "queue.py")


class Interrupt(KeyboardInterrupt):
    pass


def at_every_place(work, event="opcode"):
    """Runs `work` again and again. Each run is interrupted at a place where none was before.

    It yields after each one, with the exception still alive, as a notebook keeps it. A place is a
    bytecode or a "line" of cukern, and a loop's is tried in its first two rounds. The last run is
    whole.
    """
    tried = set()

    def trace(visits, frame, kind, _):
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE) and not file.endswith(_THREADING):
            return None
        frame.f_trace_opcodes = event == "opcode"
        if kind == event and frame.f_lineno:  # a generator that is being collected has no line
            place = frame.f_code, frame.f_lasti
            visits[place] = min(visits.get(place, 0) + 1, 2)
            if (place, visits[place]) not in tried:
                tried.add((place, visits[place]))
                raise Interrupt(f"{file}:{frame.f_lineno}")
        return frame.f_trace or sys.gettrace()

    sys._getframe().f_trace_opcodes = True  # or Python 3.12 would not report any
    while True:
        count, previous, caught = len(tried), sys.gettrace(), None
        sys.settrace(functools.partial(trace, {}))
        try:
            work()
        except Interrupt as interrupt:
            caught = interrupt
        finally:
            sys.settrace(previous)
        if len(tried) == count:
            assert count > 5, "nothing was traced"
            return
        yield caught
