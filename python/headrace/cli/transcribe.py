"""`headrace transcribe`"""

import json
import sys
from contextlib import closing

from headrace.errors import InputError
from headrace.options.speech import TranscribeOptions
from headrace.report.console import printable
from headrace.speech.running import line_of, results


def run(options: TranscribeOptions) -> None:
    faults, is_one = [], len(options.audio or ()) == 1
    shown = printable if sys.stdout.isatty() else str
    with closing(results(options)) as each:
        for path, result in each:
            if options.json or (options.format == "json" and not options.out):
                print(json.dumps(line_of(path, result)), flush=True)
            elif not (options.out or isinstance(result, InputError)):
                text = result.written_as(options.format)
                text = text if is_one else f"{path}\t{' '.join(text.split())}\n"
                print(shown(text), end="", flush=True)
            if isinstance(result, InputError):
                faults.append(str(result))
    if faults:
        raise InputError("\n  ".join(faults))
