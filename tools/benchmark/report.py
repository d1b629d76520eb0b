"""Figures and rows as plain text."""

import math
from typing import Any

Record = dict[str, Any]

BROKEN = ("mismatch", "failed")
_BYTES = {"GB": 1e9, "MB": 1e6, "kB": 1e3}
_UNITS = {"rate": {"TMAC/s": 1e12, "GMAC/s": 1e9}, "seconds": {"s": 1, "ms": 1e-3, "us": 1e-6}}


def figure(quantity: str, value: float) -> str:
    units = _UNITS.get(quantity, _BYTES)
    name = next((name for name, size in units.items() if value >= size), [*units][-1])
    return f"{float(f'{value / units[name]:.3g}'):g} {name}"


def machine_name(machine: Record) -> str:
    return machine.get("gpu") or f"{machine['cpu']}, {machine['cores']} cores"


def worst_score(row: Record) -> float:
    scores = [target["score"] for target in row["targets"] if "score" in target]
    return 0 if row["status"] in BROKEN else min(scores, default=math.inf)


def cells(row: Record) -> dict[str, str]:
    notes = [
        *(target["text"] + (" MISSED" if target.get("score", 1) < 1 else "") for target in row["targets"]),
        *(["other bits"] if row["status"] == "ok" and row.get("same_bits") is False else []),
        *(["same bits"] if row["kernel"] == "cublas" and row.get("same_bits") else []),
        *([row["reason"][:200]] if "reason" in row else []),
    ]
    return {
        "group": row["group"] + " --short" * row["short"],
        "kernel": row["kernel"],
        "preset": "" if row["kernel"] == "numpy" else row["preset"],
        "MxKxN": row["shape"],
        "variant": "float32" if row["kernel"] == "numpy" else row["variant"],
        "median": _outcome(row),
        "a call": figure("seconds", row["seconds"]) if "rate" in row else "",
        "spread": f"{row['spread']:.1%}" if "spread" in row else "",
        "MAC/clk/SM": f"{row['mac_per_clock_per_sm']:.1f}" if "clock_mhz" in row else "",
        "MHz": f"{row['clock_mhz']:.0f}" if "clock_mhz" in row else "",
        "throttle": ", ".join(row["throttle"]) or "none" if "throttle" in row else "",
        "against targets": "; ".join(notes),
    }


def text_report(record: Record, worst: int | None = None) -> str:
    """Every row in its own order, or only the `worst` so many, those furthest from their targets first."""
    machine, rows = record["machine"], record["rows"]
    lines = [cells(row) for row in (rows if worst is None else sorted(rows, key=worst_score)[:worst])]
    if len({line["group"] for line in lines}) == 1:
        lines = [line | {"group": ""} for line in lines]
    header = {name: name for name in next(iter(lines), ()) if any(line[name] for line in lines)}
    widths = {name: max(len(line[name]) for line in (header, *lines)) for name in header}
    table = ["  ".join(line[name].ljust(widths[name]) for name in header).rstrip() for line in (header, *lines)]
    facts = [machine_name(machine), *(f"{key} {machine[key]}" for key in ("driver", "commit") if key in machine)]
    return "\n".join([", ".join(facts), *table, summary(rows)])


def summary(rows: list[Record]) -> str:
    statuses = [row["status"] for row in rows]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(["ok", *statuses]))
    return f"{counts}; {sum(row['status'] == 'ok' and worst_score(row) < 1 for row in rows)} short of a target"


def _outcome(row: Record) -> str:
    if row["status"] != "ok":
        return row["status"].upper()
    if row["measure"] == "memory":
        places = {"gpu_bytes": "GPU", "host_bytes": "host"}
        return ", ".join(f"{figure(key, row[key])} {place}" for key, place in places.items() if key in row) + " scratch"
    return figure("rate", row["rate"]) if "rate" in row else f"{figure('seconds', row['seconds'])} {row['measure']}"
