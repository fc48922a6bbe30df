from types import SimpleNamespace

from fastai_memsafe.base import console


def test_a_day_of_progress_fills_a_log_with_few_whole_lines(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with console.Progress() as progress:
        for clock.now in range(86400):
            progress.update(0.5 + clock.now / 172800, "files")
    out = capsys.readouterr().out
    assert "\r" not in out and 40 < out.count("\n") < 60
    assert out.splitlines()[1] == "files (50%, 23:58:00 left)"
