"""Runs commands against one deadline, and keeps the report and the log."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field

_SHOWN_CHARACTERS = 1500
_LOGGED_CHARACTERS = 200_000


class CheckError(Exception):
    pass


def quoted(text):
    return f"\n\n```\n{text.strip()}\n```\n" if text.strip() else ""


@dataclass
class Section:
    name: str
    lines: list = field(default_factory=list)
    passed: bool = True
    seconds: float | None = None  # Once it has ended.

    def text(self, remark):
        verdict = "passed" if self.passed else "FAILED"
        title = "cut off" if self.seconds is None else f"{verdict}{remark} ({self.seconds:.0f} s)"
        return "\n".join([f"## {self.name}: {title}", "", *self.lines, ""])


class Runner:
    """`run` may be called from any thread. report.md is always whole, so any end leaves it.

    It keeps the sections of earlier calls with the same folder, until their parts run again.
    """

    def __init__(self, out, names, seconds, remark=""):
        out.mkdir(parents=True, exist_ok=True)
        self.environment, self.left_over = {}, []
        self._report, self._log, self._remark = out / "report.md", out / "log.txt", remark
        self._end = self._part_end = time.monotonic() + seconds
        self._lock, self._groups = threading.Lock(), set()
        self._section = None
        earlier = self._report.read_text() if self._report.exists() else ""
        self._texts = {name: f"## {name}: not run\n" for name in names}
        for text in re.split(r"^(?=## \w+: )", earlier, flags=re.M)[1:]:
            if (name := text.split(":")[0][3:]) in self._texts:
                self._texts[name] = text.rstrip() + "\n"

    def skip(self, names, why):
        self._texts |= {name: f"## {name}: not run, {why}\n" for name in names}
        self._write()

    def report(self):
        return "\n".join(["# GPU check\n", *self._texts.values()])

    def _write(self):
        if self._section:
            self._texts[self._section.name] = self._section.text(self._remark)
        partial = self._report.with_suffix(".partial")
        partial.write_text(self.report())
        partial.replace(self._report)

    def part(self, name, action, least_seconds=0, most_seconds=float("inf")):
        """Returns whether it passed. `most_seconds` keeps one that hangs from starving the rest."""
        start = time.monotonic()
        if self._end - start < least_seconds:
            self.left_over.append(name)
            self.skip([name], "as no time was left")
            return False
        self._part_end = min(self._end, start + most_seconds)
        section = self._section = Section(name)
        self._write()
        self.check(name, lambda: action(self))
        section.seconds = time.monotonic() - start
        self._write()
        self._section = None
        print(self._texts[name].splitlines()[0], flush=True)
        return section.passed

    def check(self, title, action):
        """Notes what `action` returns. Returns whether it passed: no failure stops other checks."""
        try:
            found, passed = action(), True
        except CheckError as error:
            found, passed = f"**FAILED**, {error}", False
        except Exception:
            found, passed = f"**FAILED**{quoted(traceback.format_exc(-3))}", False
        with self._lock:
            self._section.lines += [f"- {title}: {found}"] if found else []
            self._section.passed &= passed
            self._write()
        return passed

    def run(self, *command, folder=None, **environment):
        """Returns the standard output. Raises CheckError if the command fails, or time is up."""
        words, start = [str(word) for word in command], time.monotonic()
        if (seconds := self._part_end - start) <= 0:
            raise CheckError("no time was left")
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            # `timeout` leads a process group, and ends all of it even if this process is killed.
            child = subprocess.Popen(
                ["timeout", "--signal", "KILL", f"{seconds + 0.01:.2f}", *words],
                cwd=folder,
                env=os.environ | self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
            self._groups.add(child.pid)
            try:
                child.wait()
            except KeyboardInterrupt:
                self.stop()
                raise
            finally:
                self._kill(child.pid)
                said, complained = _read(output), _read(errors)
                with self._lock, self._log.open("a") as log:
                    ending = f"status {child.wait()}, {time.monotonic() - start:.1f} s"
                    tails = (text[-_LOGGED_CHARACTERS:] for text in (said, complained))
                    print(f"+ {' '.join(words)} ({ending})", *tails, sep="\n", file=log)
        if child.returncode == 0:
            return said
        why = "time was up" if time.monotonic() >= self._part_end else f"status {child.returncode}"
        shown = [said[-2 * _SHOWN_CHARACTERS :], complained[-_SHOWN_CHARACTERS:]]
        raise CheckError(why + "".join(map(quoted, shown)))

    def _kill(self, group):
        self._groups.discard(group)
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)

    def stop(self):
        """Ends all commands, and lets no more start."""
        self._end = self._part_end = 0
        for group in list(self._groups):
            self._kill(group)


def _read(file):
    file.seek(0)
    return file.read().decode(errors="replace")
