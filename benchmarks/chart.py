"""The README's charts: the models and the kernels beside their peers, and the NumPy programs."""

from collections.abc import Callable
from pathlib import Path

import figures
import numpy as np
from cases import INDUCTOR, JAX, NUMBA, ORT, TORCH, TORCH_TREADLE
from report import Rows, engines_of, program_speed_ups
from scientific import PROGRAMS, STYLE_TITLES

_STYLES = {
    "cpu": ("Treadle cpu", "#0b5cad"),
    "cuda": ("Treadle cuda", "#0b5cad"),
    "opencl": ("Treadle opencl", "#6cb2ec"),
    TORCH_TREADLE: ("torch.compile on Treadle", "#2aa198"),
    ORT: ("ONNX Runtime", "#555555"),
    INDUCTOR: ("Inductor", "#e08a3c"),
    TORCH: ("torch eager", "#c4c4c4"),
    NUMBA: ("Numba, the faster of serial and parallel", "#e08a3c"),
    JAX: ("JAX", "#555555"),
}
_SETTINGS = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "treadle"}
_LONGEST = 3.0  # a longer bar is cut, and only its label says how long it is


def draw(results: dict, path: Path) -> bool:
    """Whether there was anything to draw. The file's suffix chooses its format."""
    suites = results["suites"]
    models = suites.get("models", {})
    kernels = {k: v for k, v in suites.get("kernels", {}).items() if not k.startswith("call")}
    base = ORT if ORT in engines_of(models) else INDUCTOR
    panels = [
        (f"Models: time over {_STYLES[base][0]}'s", models, lambda _: base),
        ("Kernels: time over the fastest peer's", kernels, figures.fastest_peer),
    ]
    panels = [
        (title, timed, peer)
        for title, rows, peer in panels
        if (timed := {name: r for name, r in rows.items() if figures.time(r, peer(r))})
    ]
    if not panels:
        return False
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_SETTINGS):
        bars = max(len(rows) * (len(engines_of(rows)) + 1) for _, rows, _ in panels)
        figure = Figure(figsize=(9.5, 1.3 + 0.115 * bars), layout="constrained", facecolor="white")
        legend = {}
        for axes, panel in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            legend |= _panel(axes, *panel)
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=6, frameon=False)
        where = _where(results)
        note = f"Shorter is faster. float32 on {where}. Medians, with lines between the quartiles."
        figure.supxlabel(note, fontsize=8, color="#555555")
        figure.savefig(path, metadata={"Date": None})
    return True


def _where(results: dict) -> str:
    machine = results["machine"]
    if results["device"] == "cuda":
        return machine["devices"][-1]
    return f"{machine['threads']} threads of {machine['devices'][0]}"


def draw_programs(results: dict, path: Path) -> bool:
    """Each program's speed-up over NumPy, on the first backend and on the peers."""
    rows = results["suites"].get("programs", {})
    speed_ups = program_speed_ups(rows, results["backends"][:1])
    speed_ups = {engine: values for engine, values in speed_ups.items() if any(values.values())}
    if not speed_ups:
        return False
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_SETTINGS):
        figure = Figure(figsize=(9.5, 4.2), layout="constrained", facecolor="white")
        panels = figure.subplots(1, len(STYLE_TITLES), sharex=True)
        for axes, (style, title) in zip(panels, STYLE_TITLES.items(), strict=True):
            names = sorted(name for name in rows if PROGRAMS[name].style == style)
            for engine, values in speed_ups.items():
                label, colour = _STYLES.get(engine, (f"Treadle {engine}", "#7a5fb5"))
                marker = {NUMBA: "x", JAX: "+"}.get(engine, "o")
                found = [values[name] or np.nan for name in names]
                axes.plot(found, range(len(names)), marker, color=colour, label=label, markersize=5)
            axes.axvline(1, color="#555555", linewidth=0.6, linestyle=":", zorder=0)
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.set_yticks(range(len(names)), names, fontsize=8)
            axes.invert_yaxis()
            axes.grid(axis="y", color="#eeeeee")
            axes.set_title(title, loc="left", fontweight="bold")
            axes.tick_params(axis="y", length=0)
            axes.spines[["top", "right"]].set_visible(False)
        legend = panels[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
        note = f"Speed-up over NumPy on {_where(results)}. The peers run code adapted for them."
        figure.supxlabel(note, fontsize=8, color="#555555")
        figure.savefig(path, metadata={"Date": None})
    return True


def _panel(axes, title: str, rows: Rows, peer: Callable) -> dict:
    order, legend = list(_STYLES), {}
    engines = sorted(engines_of(rows), key=lambda e: order.index(e) if e in order else -1)
    height = 1 / (len(engines) + 1)
    for number, engine in enumerate(engines):
        label, colour = _STYLES.get(engine, (f"Treadle {engine}", "#7a5fb5"))
        for row, records in enumerate(rows.values()):
            if found := figures.ratio(records, engine, peer(records)):
                place = row + (number - (len(engines) - 1) / 2) * height
                median, low, high = np.minimum(found, _LONGEST)
                legend[label] = axes.barh(place, median, height * 0.9, color=colour)
                axes.plot([low, high], [place, place], color="black", linewidth=0.6)
                axes.text(high + 0.03, place, f"{found.median:.2f}", va="center", fontsize=7)
    axes.axvline(1, color="#555555", linewidth=0.6, linestyle=":", zorder=0)
    axes.set_yticks(range(len(rows)), [Path(name).name for name in rows])
    axes.set(
        xlim=(0, _LONGEST + 0.3), ylim=(len(rows) - 0.5, -0.5), xticks=range(int(_LONGEST) + 1)
    )
    axes.set_title(title, loc="left", fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    return legend
