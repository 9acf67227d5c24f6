"""The tables and the picture of what speed.py and arm.py recorded."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean, median

from cases import ARM_PEERS, CASES, EVERY_WIDTH, INT8_PEERS, WIDE, Case
from matplotlib import rc_context
from matplotlib.figure import Figure
from records import MISSING, markdown, read_record

LABELS = {
    "bireal": "float outer layers",
    "bireal-int8": "int8 outer layers",
    "openvino-int8": "OpenVINO int8",
    "openvino-binary": "OpenVINO binary",
    "onnxruntime-int8": "ONNX Runtime int8",
    "onnxruntime-float": "ONNX Runtime float",
    "larq-binary": "Larq binary",
    "litert-int8": "LiteRT int8",
}
RESNET, BIREAL, LENET = "resnet18-224x224", "bireal18-224x224", "lenet300-28x28"
TRANSFORMERS = "deit-224x224", "convnext-224x224"
DUELS = [  # the case, our precision, and what it is compared with
    (BIREAL, "bireal", "openvino-binary"),
    (BIREAL, "bireal-int8", "openvino-binary"),
    (BIREAL, "bireal", "larq-binary"),
    (RESNET, "float", "onnxruntime-float"),
    (RESNET, "w1a2", "int8"),
    *((case, "float", "onnxruntime-float") for case in TRANSFORMERS),
    *((case, "int8", peer) for case in TRANSFORMERS for peer in INT8_PEERS),
    (LENET, "pmf", "float"),
    (LENET, "bnn", "onnxruntime-float"),
]
INT8_CASES = [case for case in CASES.values() if set(INT8_PEERS) <= set(case.peers)]
CNNS = [x for x in INT8_CASES if len(x.shape) == 3 and x.network not in ("deit", "convnext")]
GROUPS = {False: "", True: ", held out"}
ARM_CORES = ("A53", "A72", "A76", "V1")

Minima = dict[str, dict[str, float]]  # by case, then by engine


def label(engine: str) -> str:
    return LABELS.get(engine, engine)


def minima_by_setting() -> dict[str, Minima]:
    settings: dict[str, Minima] = {}
    for row, figures in read_record("speed").items():
        vectors, threads, case = row.split("/")
        setting = f"{vectors}, {threads} thread{'s' * (threads != '1')}"
        ms = {engine: x["min_ms"] for engine, x in figures["times"].items()}
        settings.setdefault(setting, {})[case] = ms
    return settings


def speed_up(times: dict[str, float], ours: str, rivals: Sequence[str]) -> float | None:
    """Over the fastest of the rivals that ran."""
    theirs = [times[name] for name in rivals if name in times]
    return min(theirs) / times[ours] if theirs and ours in times else None


def shown(figure: float | None, form: str = ".2f") -> str:
    return "" if figure is None else format(figure, form)


def over_int8_peers() -> str:
    def summary(minima: Minima, precision: str, held_out: bool) -> str:
        cases = [case.name for case in CNNS if case.held_out == held_out]
        ratios = [speed_up(minima.get(case, {}), precision, INT8_PEERS) for case in cases]
        return f"{geometric_mean(ratios):.2f} ({min(ratios):.2f})" if all(ratios) else MISSING

    settings = minima_by_setting()
    rows = (
        [precision + group, *(summary(x, precision, held_out) for x in settings.values())]
        for precision in EVERY_WIDTH
        for held_out, group in GROUPS.items()
        if precision in WIDE or not held_out
    )
    return markdown(["Geometric mean (least)", *settings], rows)


def duels() -> str:
    settings = minima_by_setting()
    rows = (
        [
            f"{case}: {label(ours)} over {LABELS.get(rival, f'our {rival}')}",
            *(shown(speed_up(x.get(case, {}), ours, [rival])) for x in settings.values()),
        ]
        for case, ours, rival in DUELS
    )
    return markdown(["Speed-up", *settings], (row for row in rows if any(row[1:])))


def times() -> str:
    def row(case: Case, ms: dict[str, float], engines: Sequence[str]) -> list[str]:
        return [case.name + GROUPS[case.held_out], *(shown(ms.get(e), ".3g") for e in engines)]

    settings, tables = minima_by_setting(), []
    for setting, minima in settings.items():
        ran = [case for case in INT8_CASES if case.name in minima]
        engines = [e for e in (*INT8_PEERS, *EVERY_WIDTH) if any(e in x for x in minima.values())]
        rows = (row(case, minima[case.name], engines) for case in ran)
        tables.append(markdown([f"Least ms: {setting}", *map(label, engines)], rows))
    others = dict.fromkeys(
        (case, engine)
        for case, *pair in DUELS
        for engine in pair
        if engine not in (*INT8_PEERS, *EVERY_WIDTH)
    )
    rows = (
        [
            f"{case}: {label(engine)}",
            *(shown(x.get(case, {}).get(engine), ".3g") for x in settings.values()),
        ]
        for case, engine in others
    )
    ran = (row for row in rows if any(row[1:]))
    return "\n".join([*tables, markdown(["Least ms", *settings], ran)])


def sizes() -> str:
    builds = {row.split("/", 1)[1]: x for row, x in read_record("builds").items() if "AVX2" in row}
    rows = (
        [
            name.replace("/", ": "),
            *(f"{x[key] / 1e3:,.0f}" for key in ("weight_bytes", "ram_bytes")),
        ]
        for name, x in builds.items()
        if name.partition("/")[0] in (RESNET, BIREAL, LENET)
    )
    return markdown(["KB, for AVX2", "stored weights", "RAM beside them"], rows)


def peaks() -> str:
    kinds = ("float", "int8", "popcount")
    rows = (
        [f"{vectors} ({x['cpu']})", *(x["gmacs"].get(kind, "") for kind in kinds)]
        for vectors, x in read_record("peaks").items()
    )
    return markdown(["Peak GMAC/s of one core", *kinds], rows)


def cost_model() -> str:
    speed, groups = read_record("speed"), {}
    for row, build in read_record("builds").items():
        vectors, case, precision = row.split("/")
        if measured := speed.get(f"{vectors}/1/{case}", {}).get("times", {}).get(precision):
            group = groups.setdefault(vectors + GROUPS[CASES[case].held_out], [])
            group.append((build["estimated_ms"] / measured["min_ms"], build["layer_error"]))
    rows = []
    for group, pairs in groups.items():
        ratios, layers = zip(*pairs, strict=True)
        whole = [abs(ratio - 1) for ratio in ratios]
        scaled = [abs(ratio / median(ratios) - 1) for ratio in ratios]
        cells = (f"{median(errors):.0%} ({max(errors):.0%})" for errors in (whole, layers, scaled))
        rows.append([group, len(pairs), *cells])
    headings = ["builds", "whole build", "layer by layer", "whole build, scaled"]
    return markdown(["Median (worst) error", *headings], rows)


def arm_cycles() -> dict[str, dict[str, dict[str, float]]]:
    """Millions, by case, then by core, then by engine."""
    cycles: dict[str, dict[str, dict[str, float]]] = {}
    for row, by_core in read_record("arm").items():
        case, engine = row.split("/")
        for core, count in by_core.items():
            cycles.setdefault(case, {}).setdefault(core, {})[engine] = count / 1e6
    return cycles


def arm() -> str:
    def cell(cycles: dict[str, float], engine: str) -> str:
        rivals = () if engine in ARM_PEERS else ARM_PEERS
        ratio = speed_up(cycles, engine, rivals)
        return shown(cycles.get(engine), ".1f") + (f" ({ratio:.2f})" if ratio else "")

    rows = (
        [
            f"{case}{GROUPS[CASES[case].held_out]}: {label(engine)}",
            *(cell(cores.get(core, {}), engine) for core in ARM_CORES),
        ]
        for case, cores in arm_cycles().items()
        for engine in dict.fromkeys(engine for cycles in cores.values() for engine in cycles)
    )
    return markdown(["Estimated cycles, millions", *ARM_CORES], rows)


def draw(file: Path) -> None:
    settings = {k: x for k, x in minima_by_setting().items() if k.endswith("1 thread")}
    figure = Figure((7.5, 3.6 * len(settings)), layout="constrained")
    figure.supxlabel("ms for one 224x224 image", size="medium")
    networks = {RESNET: "ResNet-18", BIREAL: "Bi-Real-18"}
    for place, (title, minima) in enumerate(settings.items(), 1):
        bars = sorted(
            (ms, f"{name}: {label(engine)}", engine in CASES[case].precisions)
            for case, name in networks.items()
            for engine, ms in minima.get(case, {}).items()
        )
        lengths, names, ours = zip(*reversed(bars), strict=True)
        colours = ["#1668b3" if is_ours else "#a9b0ba" for is_ours in ours]
        axes = figure.add_subplot(len(settings), 1, place, title=f"{title}; qcompile in blue")
        axes.bar_label(axes.barh(names, lengths, color=colours), fmt=" %.3g")
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.hashsalt": "qcompile", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


TABLES: dict[str, Callable[[], str]] = {
    "over-int8-peers": over_int8_peers,
    "duels": duels,
    "times": times,
    "sizes": sizes,
    "peaks": peaks,
    "cost-model": cost_model,
    "arm": arm,
}
