"""Carries a running guest's streams, Ctrl-C and exit status."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from rdmapy.lab.errors import LabError, LabTimeout
from rdmapy.lab.qemu import Streams

Sink = Callable[[bytes], object]

_CHUNK = 1 << 16
_CONSOLE_KEPT = 1 << 18
_BOOT_SECONDS = 180
_SECONDS_AFTER_CTRL_C = 15
_SECONDS_TO_DRAIN = 10


class Output:
    """Passes one stream on as it comes, up to the mark that the guest ends it with."""

    def __init__(self, sink: Sink, end_mark: bytes) -> None:
        self._sink = sink
        self._end_mark = end_mark
        self._held = b""
        self.ended = False

    def feed(self, data: bytes) -> None:
        data, mark, _ = (self._held + data).partition(self._end_mark)
        self.ended = bool(mark)
        start = data.rfind(self._end_mark[:1])
        if not self.ended and start >= 0 and self._end_mark.startswith(data[start:]):
            data, self._held = data[:start], data[start:]
        else:
            self._held = b""
        if data:
            self._sink(data)


class Relay:
    """The host's side of one boot."""

    def __init__(
        self, streams: Streams, stdin: bytes | int, stdout: Output, stderr: Output
    ) -> None:
        """`stdin` is the whole input, or a descriptor to read it from."""
        self._streams = streams
        self._source = stdin if isinstance(stdin, int) else None
        self._input = memoryview(stdin if isinstance(stdin, bytes) else b"")
        self._input_open = True
        self._outputs = {streams.stdout: stdout, streams.stderr: stderr}
        self._readable = {streams.stdout, streams.stderr, streams.control, streams.console}
        self._console = bytearray()
        self._control = b""
        self._interrupts = 0
        self._give_up_at: float | None = None
        self._started = False
        self._status: int | None = None
        streams.stdin.setblocking(False)

    @property
    def started(self) -> bool:
        return self._started

    @property
    def interrupted(self) -> bool:
        return self._interrupts > 0

    def run(self, timeout: float | None) -> int:
        """Relay until the program has ended and all of its output has come."""
        with self._forwarding_ctrl_c():
            return self._relay(timeout)

    def _relay(self, timeout: float | None) -> int:
        began = time.monotonic()
        while self._status is None or not all(out.ended for out in self._outputs.values()):
            if not self._readable:
                raise self._death()
            moved = self._step(1 if self._status is None else _SECONDS_TO_DRAIN)
            if self._status is not None and not moved:
                break  # a process that cannot be killed holds a pipe open
            now = time.monotonic()
            if self._give_up_at is not None and now > self._give_up_at:
                raise KeyboardInterrupt
            if self._status is None and timeout is not None and now - began > timeout:
                raise LabTimeout(
                    f"The guest was stopped after {timeout:g} s.", console=self._console_text()
                )
            if not self._started and now - began > _BOOT_SECONDS:
                raise self._death()
        assert self._status is not None
        return self._status

    def _step(self, seconds: float) -> bool:
        poller = select.poll()
        for stream in self._readable:
            poller.register(stream, select.POLLIN)
        if self._started and self._input_open:
            if self._input:
                poller.register(self._streams.stdin, select.POLLOUT)
            elif self._source is not None:
                poller.register(self._source, select.POLLIN)
            else:
                self._end_input()

        ready = {descriptor for descriptor, _ in poller.poll(seconds * 1000)}
        for stream in [stream for stream in self._readable if stream.fileno() in ready]:
            self._receive(stream)
        if self._streams.stdin.fileno() in ready:
            self._send_input()
        elif self._source is not None and self._source in ready:
            self._read_input(self._source)
        return bool(ready)

    def _receive(self, stream: socket.socket) -> None:
        try:
            data = stream.recv(_CHUNK)
        except ConnectionError:
            data = b""
        if not data:
            self._readable.remove(stream)
        elif stream is self._streams.console:
            self._console += data
            del self._console[:-_CONSOLE_KEPT]
        elif stream is self._streams.control:
            *lines, self._control = (self._control + data).split(b"\n")
            for line in lines:
                self._started = True
                if line.startswith(b"exit "):
                    self._status = int(line[5:])
        else:
            self._outputs[stream].feed(data)

    def _read_input(self, source: int) -> None:
        try:
            self._input = memoryview(os.read(source, _CHUNK))
        except BlockingIOError:
            return
        except OSError:
            pass  # input that cannot be read has ended
        if not self._input:
            self._source = None

    def _send_input(self) -> None:
        try:
            self._input = self._input[self._streams.stdin.send(self._input[:_CHUNK]) :]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._input_open = False

    def _end_input(self) -> None:
        # Not close(): on a hang-up QEMU drops what it has not read yet.
        self._input_open = False
        with contextlib.suppress(OSError):
            self._streams.stdin.shutdown(socket.SHUT_WR)

    @contextlib.contextmanager
    def _forwarding_ctrl_c(self) -> Iterator[None]:
        if (
            threading.current_thread() is not threading.main_thread()
            or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        ):
            yield
            return
        signal.signal(signal.SIGINT, self._on_ctrl_c)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_ctrl_c(self, *_: object) -> None:
        now = time.monotonic()
        # One Ctrl-C can arrive twice: from the terminal, and passed on by a parent such as timeout.
        if self._give_up_at is not None and now < self._give_up_at - _SECONDS_AFTER_CTRL_C + 0.2:
            return
        self._interrupts += 1
        if not self._started or self._interrupts > 1:
            raise KeyboardInterrupt
        self._give_up_at = now + _SECONDS_AFTER_CTRL_C
        with contextlib.suppress(OSError):
            self._streams.control.sendall(b"INT\n")

    def _console_text(self) -> str:
        return self._console.decode(errors="replace").replace("\r", "")

    def _death(self) -> LabError:
        if self._started:
            return LabError("The guest died while the program ran.", console=self._console_text())
        return LabError("The guest failed to start.", console=self._console_text())
