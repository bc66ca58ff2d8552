"""Runs `midwatch`, and kills it with SIGKILL at the COUNT-th call of a function.

python crash_injection.py module:Class.function before|after COUNT run --config ...
"""

import itertools
import os
import pkgutil
import signal
import sys

from midwatch.cli.main import main

target, timing, crash_at_call = sys.argv[1:4]
path, _, name = target.rpartition(".")
owner = pkgutil.resolve_name(path)
original, call_counter = getattr(owner, name), itertools.count(1)


def call_or_crash(*arguments, **options):
    if next(call_counter) < int(crash_at_call):
        return original(*arguments, **options)
    if timing == "after":
        original(*arguments, **options)
    return os.kill(os.getpid(), signal.SIGKILL)


setattr(owner, name, call_or_crash)
main(sys.argv[4:])
