"""Tells observers when Numba compiles, which it does only for code that is not in its cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import override

lazy from numba.core import event

# Each is called in the compiling thread, before a function is compiled.
observers: list[Callable[[], None]] = []


@contextmanager
def observe_compilation(observer: Callable[[], None]) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


def notify_observers() -> None:
    """A parent process also calls this for the compilations of its workers."""
    for observer in observers.copy():
        observer()


@cache
def listen_to_compiler() -> None:
    class Listener(event.Listener):
        @override
        def on_start(self, event: event.Event) -> None:
            notify_observers()

        @override
        def on_end(self, event: event.Event) -> None:
            pass

    event.register("numba:compile", Listener())
