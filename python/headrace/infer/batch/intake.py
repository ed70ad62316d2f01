"""The pass over the whole input before the model loads. Requests then wait on disk, not in RAM."""

import pickle
from array import array
from collections.abc import Iterator
from typing import IO, Any

from headrace import _engine
from headrace.data.data_file import DataFile
from headrace.data.rows import Row
from headrace.errors import InputError
from headrace.infer.batch.inputs import Bodies, custom_id_of, read_file, without_paths
from headrace.infer.batch.jobs import Jobs, Line, describe
from headrace.infer.batch.results import Results, digest
from headrace.report.progress import ProgressReport
from headrace.server.errors import ApiError
from headrace.text.messages import show

# For each request, what planning takes for a moment, and sets as they grow.
_PASSING_BYTES = 256
# These take next to nothing, so the plan's refusal comes first, which names a budget.
_FEW = 8192


def _id_prefixes(files: list[DataFile]) -> list[str]:
    """Where it can, it leaves out the folder, which a resume may spell otherwise."""
    names = [file.name.rpartition("/")[2] for file in files]
    if len(set(names)) < len(names):
        names = [file.name for file in files]
    return [f"{name}:" for name in names] if len(names) > 1 else ["line-"]


class Intake:
    def __init__(self, bodies: Bodies, jobs: Jobs, results: Results, spool: IO[bytes]) -> None:
        self._bodies, self._jobs, self._results, self._spool = bodies, jobs, results, spool
        self._planner = _engine.BatchPlanner()
        self._seen: set[bytes] = set()
        self._offsets, self._error_offsets = array("q"), array("q")
        self._plain_fault: str | None = None
        self._readable = self.scored_tokens = 0
        self.requests = self.all_bytes = self.largest_bytes = self.parsing_bytes = 0
        self.decoding_bytes = 0  # Without media, none.
        self.longest = (0, "")  # The most tokens that a request may reach, and its place.

    def read(self, files: list[DataFile], report: ProgressReport) -> None:
        template = self._bodies.template
        for file, prefix in zip(files, _id_prefixes(files), strict=True):
            file.on_bad_row = lambda error: self._fail(None, describe(error))
            file.template_columns = frozenset(template.columns if template else ())
            for row in read_file(file):
                self._take(row, f"{prefix}{row.line}")
                if self.requests % 64 == 0:
                    report.show(f"reading {self.requests:,} requests", 0)
                    self._check_room(row.place, file.options.ram)
            for note in file.notes[:5]:
                report.line("note", f"{file.name}: {note}")
        if not self.requests:
            raise InputError(f"{files[0].name}: the file is empty, or has only a header")
        if self._plain_fault and not self._readable:
            raise InputError(self._plain_fault)  # It lies with the flags, and not with one row.

    def _check_room(self, place: str, ram: int | None) -> None:
        if (
            ram
            and self.requests > _FEW
            and _engine.resident_bytes() + _PASSING_BYTES * self.requests + 2**23 > ram
        ):
            cause = f"{self.requests:,} requests are all that can be planned within --ram"
            raise InputError(f"{place}: {cause}\n  Give more, or split the file.")

    def _keep(self, offsets: "array[int]", value: Any) -> None:
        offsets.append(self._spool.tell())
        pickle.dump(value, self._spool)

    def _fail(self, custom_id: str | None, error: dict[str, str]) -> None:
        self.requests += 1
        if not self._results.claim(key := digest(custom_id, error), failed=True):
            self._keep(self._error_offsets, (key, custom_id, None, error))

    def _take(self, row: Row, usual_id: str) -> None:
        is_request = self._bodies.is_request(row)
        custom_id = custom_id_of(row, None if is_request else usual_id)
        try:
            if (name := bytes.fromhex(digest(custom_id))) in self._seen and custom_id is not None:
                cause = f"an earlier line has the custom_id {show(custom_id)} too"
                raise ApiError(400, cause, code="duplicate_custom_id")
            self._seen.add(name)
            try:
                is_chat, body, has_media = self._bodies.read(row, is_request)
            except InputError as error:
                if not is_request:
                    self._plain_fault = self._plain_fault or f"{row.place}: {error}"
                raise
            self._readable += 1
            content = (without_paths(body), self._jobs.media_fingerprint) if has_media else (body,)
            key = digest(custom_id, is_chat, *content)
            line = Line(key, custom_id, row.place, is_request, is_chat, body)
            if not self._results.claim(line.key):
                self._plan(line)
            self.requests += 1
        except (InputError, ApiError) as error:
            self._fail(custom_id, describe(error, f"{row.place}: "))

    def _plan(self, line: Line) -> None:
        job = self._jobs.of(line)
        prompts, own = [prompt.cache_ids for prompt in job.prompts], job.settings
        scope = ascii((job.order.variant.adapter, own.cache_salt))
        self._planner.add(prompts, scope, own.n, own.max_tokens or 0)
        self._keep(self._offsets, tuple(line))
        if (tokens := max(map(len, prompts)) + (own.max_tokens or 0)) > self.longest[0]:
            self.longest = tokens, line.place
        if own.echo and own.logprobs is not None and job.labels is None:
            self.scored_tokens += own.n * sum(map(len, prompts))
        self.decoding_bytes = max(self.decoding_bytes, job.prompts[0].decoding_bytes)
        size = job.size_bytes
        self.all_bytes, self.largest_bytes = self.all_bytes + size, max(self.largest_bytes, size)
        parsing = (4 if job.prompts[0].placed else 16) * len(line.body)
        self.parsing_bytes = max(self.parsing_bytes, parsing + 512 * len(prompts[0]))

    def plan(self) -> _engine.BatchOrder:
        """It ends the reading, and frees what that took."""
        self._spool.flush()
        self._seen = set()
        planner, self._planner = self._planner, _engine.BatchPlanner()
        return planner.plan()

    def _at(self, offset: int) -> Any:
        self._spool.seek(offset)
        return pickle.load(self._spool)

    def errors(self) -> Iterator[Any]:
        return map(self._at, self._error_offsets)

    def lines(self, order: _engine.BatchOrder) -> Iterator[tuple[Line, int]]:
        """Each with the tokens that it has in common with the next."""
        for entry, kept_tokens in map(order.__getitem__, range(len(order))):
            yield Line(*self._at(self._offsets[entry])), kept_tokens
