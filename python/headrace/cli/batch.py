"""`headrace batch`"""

import json

from headrace.infer.batch.running import batch
from headrace.options.declaring import call_with
from headrace.options.inference import BatchOptions
from headrace.report.console import format_duration, make_console, print_line


def run(options: BatchOptions) -> None:
    result, console = call_with(batch, options), make_console(stderr=False)
    if options.json:
        print(json.dumps(result))
        return
    text = "{requests:,}, of which {failed:,} failed and {resumed:,} were done before"
    print_line(console, "requests", text.format_map(result))
    text = (
        "{prompt_tokens:,} of prompts, {computed_prompt_tokens:,} computed, {output_tokens:,} new"
    )
    print_line(console, "tokens", text.format_map(result))
    print_line(console, "results", f"{options.out}, after {format_duration(result['seconds'])}")
