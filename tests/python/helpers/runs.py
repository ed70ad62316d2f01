"""Acts on a run in this process at a chosen moment."""

import signal
from contextlib import contextmanager

import headrace
import pytest
from headrace.report.training import TrainingReport


@contextmanager
def meddling(*acts):
    """Each is the fields of an event, and what to do when the run first reports that."""
    waiting, show = list(acts), TrainingReport.event

    def hear(report, event):
        show(report, event)
        if waiting and waiting[0][0].items() <= event.items():
            waiting.pop(0)[1]()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingReport, "event", hear)
        yield
    assert not waiting


def after_step(number):
    return {"event": "step", "step": number}


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def train_and_stop(*arguments, **options):
    """After its second step."""
    with meddling((after_step(2), press_ctrl_c)), pytest.raises(KeyboardInterrupt, match="saved"):
        headrace.train(*arguments, **options)


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}
