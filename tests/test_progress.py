"""The progress of long jobs, on a clock that the tests move."""

import pytest

from mnnjax import _progress


def lines_of(items, seconds_each, monkeypatch, capsys, **options):
    now = 0
    monkeypatch.setattr(_progress, "monotonic", lambda: now)
    for _ in _progress.track(items, "[b]Packing", **options):
        now += seconds_each
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(("items", "options"), [(range(5), {}), ((n for n in range(5)), {"total": 5})])
def test_a_pipe_gets_a_line_every_ten_seconds(monkeypatch, capsys, items, options):
    lines = lines_of(items, 6, monkeypatch, capsys, **options)
    assert lines == ["[b]Packing: 2 of 5, 0:00:18 left", "[b]Packing: 4 of 5, 0:00:06 left"]


def test_a_short_job_prints_nothing_to_a_pipe(monkeypatch, capsys):
    assert lines_of(range(5), 1, monkeypatch, capsys) == []


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    text = "".join(lines_of(range(5), 1, monkeypatch, capsys))
    assert "[b]Packing" in text and "1 of 5, 0:00:04 left" in text
