import logging

from truedraft_cli import output
from truedraft_cli.output import LINE_INTERVAL_SECONDS, ProgressLines, show_progress


def test_plain_progress_is_a_line_at_first_and_then_now_and_again(capsys):
    seconds = iter(range(100))
    progress = ProgressLines(clock=lambda: next(seconds))
    for step in range(LINE_INTERVAL_SECONDS + 2):
        progress("Downloading model", step * 10**8, 2 * 10**9)
    progress("Loading model", 0, 2 * 10**9)
    assert capsys.readouterr().err.splitlines() == [
        "Downloading model",
        "Downloading model (1.0 GB of 2.0 GB)",
        "Loading model",
    ]


def test_a_terminal_gets_bars_with_labels_as_written(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with show_progress() as progress:
        progress("Loading [/odd] folder", 10**9, 2 * 10**9)
    shown = capsys.readouterr()
    assert "Loading [/odd] folder" in shown.err and "1.0 GB of 2.0 GB" in shown.err
    assert shown.out == ""


def test_a_logged_exception_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    output.set_up()
    logging.getLogger("truedraft_cluster").warning("two\nlines", exc_info=ValueError("why"))
    assert capsys.readouterr().err == "warning: two lines: ValueError('why')\n"
