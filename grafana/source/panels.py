"""Grafana's JSON for a stat, a graph, a table and a grid of rows."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]
Steps = Sequence[tuple[float | None, str]]

DATA_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
NEUTRAL: Steps = [(None, "blue")]


def _panel(
    kind: str,
    title: str,
    about: str,
    unit: str,
    queries: dict[str, str],
    width: int,
    steps: Steps,
    empty: str,
) -> Json:
    """`queries` maps a legend to its PromQL."""
    instant = kind != "timeseries"
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": DATA_SOURCE,
        "gridPos": {"w": width, "h": 4 if kind == "stat" else 8},
        "targets": [
            {
                "refId": chr(ord("A") + index),
                "datasource": DATA_SOURCE,
                "expr": query,
                "legendFormat": legend,
                "instant": instant,
                "range": not instant,
            }
            for index, (legend, query) in enumerate(queries.items())
        ],
        "fieldConfig": {
            "defaults": {
                "unit": unit,
                "min": 0,
                "noValue": empty,
                "color": {"mode": "thresholds" if instant else "palette-classic"},
                "thresholds": {
                    "mode": "absolute",
                    "steps": [{"value": value, "color": color} for value, color in steps],
                },
            },
            "overrides": [],
        },
    }


def stat(
    title: str,
    about: str,
    unit: str,
    queries: dict[str, str],
    steps: Steps,
    *,
    width: int = 4,
    words: dict[int, str] | None = None,
    text: str = "auto",
) -> Json:
    result = _panel("stat", title, about, unit, queries, width, steps, "Not running")
    result["options"] = {
        "reduceOptions": {"calcs": ["lastNotNull"], "fields": "", "values": False},
        "colorMode": "background",
        "graphMode": "none",
        "textMode": text,
    }
    mappings = [{"type": "special", "options": {"match": "null", "result": {"color": "red"}}}]
    if words:
        options = {str(value): {"text": word} for value, word in words.items()}
        mappings.append({"type": "value", "options": options})
    result["fieldConfig"]["defaults"]["mappings"] = mappings
    return result


def graph(
    title: str,
    about: str,
    unit: str,
    queries: dict[str, str],
    steps: Steps = NEUTRAL,
    *,
    width: int = 8,
    stack: bool = False,
    empty: str = "None in this range",
) -> Json:
    result = _panel("timeseries", title, about, unit, queries, width, steps, empty)
    result["options"] = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    result["fieldConfig"]["defaults"]["custom"] = {
        "fillOpacity": 30 if stack else 8,
        "showPoints": "auto",
        "stacking": {"mode": "normal" if stack else "none", "group": "A"},
        "thresholdsStyle": {"mode": "dashed" if len(steps) > 1 else "off"},
    }
    return result


def table(
    title: str, about: str, key: Sequence[str], columns: dict[str, tuple[str, str]], *, empty: str
) -> Json:
    """A row for each value of the `key` labels. `columns` maps a heading to its unit and PromQL, and the first sorts."""
    queries = {heading: query for heading, (_, query) in columns.items()}
    result = _panel("table", title, about, "none", queries, 24, NEUTRAL, empty)
    names = {f"Value #{target['refId']}": target["legendFormat"] for target in result["targets"]}
    for target in result["targets"]:
        target["format"] = "table"
    order = {name: index for index, name in enumerate([*key, *names])}
    arranged = {"excludeByName": {"Time": True}, "indexByName": order, "renameByName": names}
    result["transformations"] = [{"id": "merge", "options": {}}, {"id": "organize", "options": arranged}]
    result["options"] = {"showHeader": True, "sortBy": [{"displayName": next(iter(columns)), "desc": True}]}
    result["fieldConfig"]["overrides"] = [
        {"matcher": {"id": "byName", "options": heading}, "properties": [{"id": "unit", "value": unit}]}
        for heading, (unit, _) in columns.items()
    ]
    return result


def lay_out(rows: dict[str, list[Json]]) -> list[Json]:
    """Number the panels and place them left to right on Grafana's grid of 24 columns."""
    placed: list[Json] = []
    x = top = bottom = 0
    for title, panels in rows.items():
        heading = {"type": "row", "title": title, "collapsed": False, "panels": []}
        for each in [heading | {"gridPos": {"w": 24, "h": 1}}, *panels]:
            box = each["gridPos"]
            if x + box["w"] > 24:
                x, top = 0, bottom
            placed.append({"id": len(placed) + 1, **each, "gridPos": {"x": x, "y": top, **box}})
            x, bottom = x + box["w"], max(bottom, top + box["h"])
    return placed
