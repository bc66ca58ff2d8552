import pytest

from midwatch.cli import progress
from midwatch.detectors.common.compilation import notify_observers, observe_compilation
from support.harness import wait_until


@pytest.fixture(autouse=True)
def without_terminal(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")


def test_progress_is_printed_as_lines_while_the_work_reports_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_PROGRESS_LINE_SECONDS", 0.01)
    with progress.progress_bar("Replaying") as set_progress:
        set_progress(0.42)
        for _ in range(2):
            wait_until(lambda: "Replaying: 42% after " in capsys.readouterr().err)


def test_short_work_prints_no_progress(capsys):
    with progress.progress_bar("Replaying") as set_progress:
        set_progress(0.5)
    assert capsys.readouterr() == ("", "")


def test_the_compilation_note_is_printed_once(capsys):
    with observe_compilation(progress.CompilationNotice()):
        notify_observers()
        notify_observers()
    assert capsys.readouterr() == ("", f"{progress.COMPILATION_NOTE}\n")
