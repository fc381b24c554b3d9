"""The command as a process of its own, which starts and ends quickly, and ends at once on Ctrl-C."""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from tempfile import TemporaryDirectory
from typing import NoReturn

from jaxfm.cli.entry import main
from jaxfm.cli.output import Farewell


def run() -> NoReturn:
    farewell = Farewell()
    _end_on_signals(farewell)
    # Importing JAX and tracing make a million objects that last, and each collection would visit them.
    gc.set_threshold(20_000, 10, 100)
    sys.meta_path.insert(0, _WithoutPandas())
    status = main(farewell=farewell)
    gc.freeze()  # spares the collections at exit
    sys.exit(status)


class _WithoutPandas:
    """pyarrow would spend 0.2 s importing pandas, only to ask whether a value has one of its types."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> None:
        if fullname == "pandas":
            raise ModuleNotFoundError("The jaxfm command does not use pandas.", name=fullname)


def _end_on_signals(farewell: Farewell) -> None:
    """Python runs a handler only once a compiled step or the compiler returns, so a thread does the work."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    ender = threading.Thread(target=lambda: _end(reader.recv(1)[0], farewell), daemon=True)
    ender.start()
    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) != signal.SIG_IGN:
            # The handler holds the main thread still, so that it makes no more files.
            signal.signal(number, lambda *_: ender.join())


def _end(number: int, farewell: Farewell) -> NoReturn:
    """No `with` block ends, so this removes the temporary folders, in which all drafts and copies lie."""
    try:
        for folder in [each for each in gc.get_objects() if type(each) is TemporaryDirectory]:
            with contextlib.suppress(OSError):
                folder.cleanup()
        new_line = "\n" if os.isatty(2) else ""  # below the progress bar
        os.write(2, f"{new_line}{farewell.line}\n".encode(errors="backslashreplace"))
    finally:
        os._exit(128 + number)
