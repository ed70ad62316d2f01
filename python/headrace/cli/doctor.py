"""`headrace doctor`"""

import json
from typing import Any

from headrace import _engine
from headrace.engine_options import doctor_options
from headrace.options.commands import DoctorOptions
from headrace.report.console import format_duration, format_rate, log_line, make_console, print_line

_PROBE_BYTES = 128 * 2**20


def _rate_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    hardware = report["hardware"]
    host, disk = hardware["host"], hardware["disk"]
    lines = []
    for precision in ("bf16", "fp32"):
        rates = hardware["device"][precision]
        text = (
            f"products {rates['product_flops'] / 1e9:,.0f} GFLOP/s, "
            f"attention {rates['attention_flops'] / 1e9:,.0f} GFLOP/s"
        )
        lines.append((precision, text))
    speed = format_rate(host["bytes_per_second"])
    lines.append(("memory", f"{_engine.format_size(host['memory'])} free, {speed} in the update"))
    if "link" in hardware:
        lines.append(("link", format_rate(hardware["link"]["bytes_per_second"]) + " each way"))
    text = (
        f"{_engine.format_size(disk['size'])} free in {report['scratch']}, reads "
        f"{format_rate(disk['read_bytes_per_second'])}, writes "
        f"{format_rate(disk['write_bytes_per_second'])}, latency "
        f"{format_duration(disk['latency_seconds'])}\n  "
        "The probe is short: many SSDs write at under half that once their cache is full."
    )
    return [*lines, ("disk", text)]


def _device_lines(device: dict[str, Any], kernels: list[dict[str, Any]]) -> list[tuple[str, str]]:
    size = _engine.format_size
    if not device["usable"]:
        return [(device["name"], f"{device['model']}, not in use")]
    if device["name"] == "cpu":
        facts = f"{device['threads']} threads, peak {device['peak_flops'] / 1e9:,.0f} GFLOP/s"
    else:
        facts = f"{size(device['memory_bytes'] - device['reserved_bytes'])} free"
    lines = [(device["name"], f"{device['model']}, {facts}")]
    own = [kernel for kernel in kernels if kernel["device"] == device["name"]]
    groups = [
        f"{status}: {', '.join(kernel['name'] for kernel in own if kernel['status'] == status)}"
        for status in dict.fromkeys(kernel["status"] for kernel in own)
    ]
    if own:
        lines.append(("kernels", f"{own[0]['build']}, " + "\n  ".join(groups)))
    if "page_locked_bytes" in device:
        limit, locked = device["page_lock_limit_bytes"], device["page_locked_bytes"]
        probe = f"the driver locked {size(locked)} when asked" if locked else "the driver refused"
        allowed = "unlimited" if limit is None else size(limit)
        lines.append(("page locks", f"`ulimit -l` is {allowed}, and {probe}"))
    return lines


def run(options: DoctorOptions) -> None:
    _engine.check_ram(
        _PROBE_BYTES + (options.threads or _engine.usable_cores()) * 2**21, options.ram
    )
    log_line("probing", "this takes a few seconds")
    report = json.loads(_engine.run_doctor(doctor_options(options)))
    if options.json:
        print(json.dumps(report))
        return
    console = make_console(stderr=False)
    for device in report["devices"]:
        for label, text in _device_lines(device, report["kernels"]):
            print_line(console, label, text)
    for label, text in _rate_lines(report):
        print_line(console, label, text)
    for finding in report["findings"]:
        text = f"{finding['rate']}: {finding['cause']}\n  {finding['remedy']}"
        print_line(console, "held back", text)
    if not report["findings"]:
        print_line(console, "held back", "by nothing that these checks can see")
