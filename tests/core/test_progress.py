import sys
import threading

import pytest

from mxfp4._core.progress import showing_progress


@pytest.mark.parametrize("log_lines", [0, 7, 49])
def test_a_log_gets_as_many_lines_as_were_asked_for(log_lines, capsys):
    with showing_progress("Working", log_lines) as show:
        for step in range(49):
            show(step / 49, "starting")
            show((step + 1) / 49, "finished")
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[-1] for line in lines] == ["finished"] * log_lines


def test_a_printed_line_goes_above_a_bar_that_needs_no_thread(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    threads = set(threading.enumerate())
    with showing_progress("Working") as show:
        show(0.5, "half")
        print("a [bold] remark", file=sys.stderr)
        assert set(threading.enumerate()) <= threads
    before, after = capsys.readouterr().err.split("\x1b[2Ka [bold] remark\n")  # it erases the bar
    assert "Working: half" in before
    assert "Working: half" in after
