"""`headrace report`"""

import json
from contextlib import closing

from headrace import _engine
from headrace.options.commands import ReportOptions
from headrace.report.console import log_line
from headrace.report.page import write_page
from headrace.report.run_record import RunRecord
from headrace.report.tensorboard import TensorBoardLog

_PAGE_BYTES = 16 * 2**20


def run(options: ReportOptions) -> None:
    folder = options.need("run")
    log = TensorBoardLog(folder / "tensorboard") if options.tensorboard else None
    record = RunRecord(folder)
    _engine.check_ram(_PAGE_BYTES, options.ram)
    out = options.out or folder
    paths = {"path": out / "report.html" if out.is_dir() else out}
    write_page(record, paths["path"])
    if log and record.history.last:
        with closing(log):
            log.replay(record.history, record.first_score)
        paths["tensorboard"] = folder / "tensorboard"
    for path in paths.values():
        log_line("saved", str(path))
    if options.json:
        print(json.dumps(paths | record.figures(), default=str))
