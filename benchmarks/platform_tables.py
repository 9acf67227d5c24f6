"""The docs' tables of what microcontrollers.py and web.py recorded."""

from records import markdown, read_record


def microcontrollers() -> str:
    rows = (
        [
            name.replace("/", ", "),
            f"{x['instructions'] / 1e6:.3f}",
            f"{x['instructions'] / x['macs']:.2f}",
            *(f"{x[key]:,}" for key in ("flash_bytes", "weight_bytes", "ram_bytes")),
        ]
        for name, x in sorted(read_record("microcontrollers").items())
    )
    headings = ["", "M instructions", "for each MAC", "flash bytes", "of them weights", "RAM bytes"]
    return markdown(headings, rows)


def web() -> str:
    rows = []
    for case, figures in read_record("web").items():
        ms = figures["min_ms"]
        peers = ms["onnxruntime-float"], ms["onnxruntime-int8"]
        for precision, extra in figures["extra_bytes"].items():
            times = (f"{x:.1f}" for x in (ms[precision], *peers))
            speed_up = f"{min(peers) / ms[precision]:.2f}"
            rows.append([f"{case}: {precision}", *times, speed_up, f"{extra / 1000:.0f}"])
    headings = [
        "Least ms",
        "qcompile",
        "peer, float",
        "peer, int8",
        "speed-up",
        "KB beyond weights",
    ]
    return markdown(headings, rows)
