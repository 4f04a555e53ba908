"""Writes dashboards/omnifeed.json. Edit the panels here, then run `python grafana/source/dashboard.py`."""

import json
from pathlib import Path

from panels import DATA_SOURCE, NEUTRAL, Json, Steps, graph, lay_out, stat, table

OUTPUT = Path(__file__).parents[1] / "dashboards" / "omnifeed.json"
LAG: Steps = [(None, "green"), (60, "orange"), (300, "red")]
NO_READ_FIGURES = "No changes, or a server source, which has no read figures"


def series(name: str, *matchers: str) -> str:
    selector = ", ".join(['connector=~"$connector"', *matchers])
    return f"{name}{{{selector}}}"


def rate(name: str, *matchers: str, by: str = "connector") -> str:
    return f"sum by ({by}) (rate({series(name, *matchers)}[$__rate_interval]))"


def in_range(name: str) -> str:
    """A series that began in the range counts whole, since increase() misses what preceded its first scrape."""
    each = series(name)
    rise = f"(max_over_time({each}[$__range]) unless {each} offset $__range) or increase({each}[$__range])"
    return f"round(sum({rise})) or 0 * sum({series('omnifeed_build_info')})"


def of_owner(name: str, by: str = "connector", *matchers: str) -> str:
    """A gauge of the instance that publishes, leaving out a standby's."""
    ignoring = "" if by == "connector" else " on (connector, instance)"
    return f"max by ({by}) ({series(name, *matchers)} unless{ignoring} {series('omnifeed_standby')} == 1)"


def per_change(name: str) -> str:
    work = rate(name, 'path=~"pruned|fallback"')
    changes = rate("omnifeed_events_total", 'op!="snapshot"')
    from_files = series("omnifeed_source_info", 'route="files"')
    return f"{work} / ({changes} > 0) and on (connector) {from_files}"


def health() -> list[Json]:
    up = series("omnifeed_build_info")
    halted = series("omnifeed_halted")
    paused = series("omnifeed_paused", 'source=""', 'table=""')
    any_is_bad: Steps = [(None, "green"), (1, "orange")]
    return [
        stat(
            "Running",
            "Instances that Prometheus can scrape, a standby included. 0 for a connector that was seen "
            "in this time range and is gone.",
            "none",
            {
                "{{connector}}": f"count by (connector) ({up}) "
                f"or 0 * max by (connector) (max_over_time({up}[$__range]))"
            },
            [(None, "red"), (1, "green")],
            width=3,
        ),
        stat(
            "State",
            "Why a connector has stopped for an operator, if it has. The runbook covers each reason.",
            "none",
            {
                "{{connector}}: {{reason}}": f"max by (connector, reason) ({halted}) == 1 or on (connector) "
                f'label_replace(0 * max by (connector) ({paused}), "reason", "paused", "", "") or on (connector) '
                f'label_replace(max by (connector) ({halted}), "reason", "ok", "", "")'
            },
            [(None, "green"), (1, "red")],
            width=5,
            text="name",
        ),
        stat(
            "Behind by",
            "Age of the oldest commit that is not yet in Kafka. 0 when caught up.",
            "s",
            {"{{connector}}": of_owner("omnifeed_lag_seconds")},
            LAG,
        ),
        stat(
            "Commits behind",
            "Commits of the source that are not yet in Kafka.",
            "short",
            {"{{connector}}": of_owner("omnifeed_lag_commits")},
            [(None, "green"), (100, "orange"), (1000, "red")],
            width=3,
        ),
        stat(
            "Source last seen",
            "Time since a poll reached the source, up to one scrape interval when all is well. "
            "While this grows, the lag figures are too low.",
            "s",
            {
                "{{connector}}": "clamp_min(time() - max by (connector) "
                f"({series('omnifeed_last_poll_timestamp_seconds')}), 0)"
            },
            [(None, "green"), (90, "orange"), (300, "red")],
            width=3,
        ),
        stat(
            "Errors",
            "Errors of any kind in this time range, including those that a retry got past.",
            "short",
            {"errors": in_range("omnifeed_errors_total")},
            any_is_bad,
            width=3,
        ),
        stat(
            "Values omitted",
            "Values left out of records in this time range, under on_oversized: omit.",
            "short",
            {"omitted": in_range("omnifeed_values_omitted_total")},
            any_is_bad,
            width=3,
        ),
    ]


def sources() -> list[Json]:
    picked, by, legend = 'source=~"$source"', "connector, source", "{{connector}} {{source}}"
    one_source = "The connector follows one source"

    def in_state(state: str, rank: int) -> str:
        matcher = f'state=~"{state}"'
        return f"{rank} * {of_owner('omnifeed_source_state', f'{by}, state, reason', picked, matcher)}"

    ranks = {"halted": 3, ".*paused": 2, "loading|behind": 1, "ok": 0}
    lag = of_owner("omnifeed_source_lag_seconds", by, picked)
    events = rate("omnifeed_source_events_total", picked, by=by)
    return [
        table(
            "Sources",
            "A row for each of many sources, the troubled ones first. Pick some with the variable Source.",
            ["connector", "source", "state", "reason"],
            {
                "Trouble": ("none", " or ".join(in_state(state, rank) for state, rank in ranks.items())),
                "Behind by": ("s", lag),
                "Commits behind": ("short", of_owner("omnifeed_source_lag_commits", by, picked)),
                "Events": ("ops", events),
            },
            empty=one_source,
        ),
        graph(
            "Events by source",
            "Events committed to Kafka, for the ten busiest of the picked sources.",
            "ops",
            {legend: f"topk(10, {events} > 0)"},
        ),
        graph(
            "Lag by source",
            "Age of the oldest commit that is not yet in Kafka, for the ten picked sources that are furthest behind.",
            "s",
            {legend: f"topk(10, {lag} > 0)"},
            LAG,
        ),
        graph(
            "Paused",
            "What `omnifeed pause` holds: a whole connector, a source or a table.",
            "none",
            {f"{legend} {{{{table}}}}": of_owner("omnifeed_paused", f"{by}, table")},
            stack=True,
            empty="Nothing is paused",
        ),
    ]


def events() -> list[Json]:
    return [
        graph(
            "Events by type",
            "Events committed to Kafka, for each node type, edge type or table.",
            "ops",
            {"{{connector}} {{type}}": rate("omnifeed_events_total", by="connector, type")},
            stack=True,
        ),
        graph(
            "Events by operation",
            "Inserts, updates, deletes and snapshot rows committed to Kafka.",
            "ops",
            {"{{op}}": rate("omnifeed_events_total", by="op")},
            stack=True,
        ),
        graph(
            "Lag",
            "Age of the oldest commit that is not yet in Kafka. The alert fires above the red line.",
            "s",
            {"{{connector}}": of_owner("omnifeed_lag_seconds")},
            LAG,
        ),
        graph(
            "Dead letters",
            "Rows that could not be published, under on_bad_row: dead_letter, since each process started.",
            "short",
            {
                "{{connector}} {{type}}: {{reason}}": "sum by (connector, type, reason) "
                f"({series('omnifeed_dead_letters_total')}) > 0"
            },
            width=24,
        ),
    ]


def scan() -> list[Json]:
    intervals = "omnifeed_intervals_total"
    fallbacks = rate(intervals, 'path="fallback"')
    server = series("omnifeed_source_info", 'route="server"')
    return [
        graph(
            "Intervals by path",
            "One interval is one changed table in one commit. Pruned reads only the candidate rows, "
            "fallback compares both versions whole, and server takes the changes from the server's feed.",
            "ops",
            {"{{path}}": rate(intervals, by="path")},
            stack=True,
        ),
        graph(
            "Intervals by reason",
            "Why each path was taken. The metric reference explains the reasons.",
            "ops",
            {"{{path}}: {{reason}}": rate(intervals, by="path, reason")},
            stack=True,
        ),
        graph(
            "Share that falls back",
            "Intervals that cost a whole table, out of all. Half an hour above the line raises an alert.",
            "percentunit",
            {"{{connector}}": f"({fallbacks} or 0 * {rate(intervals)}) / ({rate(intervals)} > 0)"},
            [(None, "green"), (0.5, "red")],
        ),
        stat(
            "Read figures",
            "A server source has no read figures, because the server does the reading. "
            "The three panels below leave such connectors out.",
            "none",
            {
                "{{connector}}": f"max by (connector) ({server}) "
                f"or 0 * max by (connector) ({series('omnifeed_source_info')})"
            },
            [(None, "green"), (1, "blue")],
            width=24,
            words={0: "Reads files: figures are Lance's own", 1: "Server source: no read figures"},
            text="value_and_name",
        ),
        graph(
            "Data reads per change",
            "Read requests to data, deletion and index files for each insert, update or delete. "
            "On the pruned path this does not grow with the table.",
            "short",
            {"{{connector}}": per_change("omnifeed_data_reads_total")},
            [(None, "green"), (100, "orange")],
            empty=NO_READ_FIGURES,
        ),
        graph(
            "Bytes read per change",
            "Bytes of those reads for each insert, update or delete. Vectors and blobs raise it.",
            "bytes",
            {"{{connector}}": per_change("omnifeed_data_read_bytes_total")},
            [(None, "green"), (10 << 20, "orange")],
            empty=NO_READ_FIGURES,
        ),
        graph(
            "Rows scanned per change",
            "Candidate rows on both sides for each change: 1 for an insert or a delete, 2 for an update. "
            "Far more means fallbacks, or a writer that rewrites rows it did not change.",
            "short",
            {"{{connector}}": per_change("omnifeed_rows_scanned_total")},
            [(None, "green"), (10, "orange")],
            empty=NO_READ_FIGURES,
        ),
    ]


def stages() -> list[Json]:
    buckets = rate("omnifeed_stage_seconds_bucket", by="stage, le")
    instances = f"max by (connector, job, instance) ({series('omnifeed_build_info')})"
    memory = f"{instances} * on (job, instance) group_left () process_resident_memory_bytes"
    return [
        graph(
            "Time per stage",
            "Share of the clock spent in each stage. At a total of 100% the connector cannot keep up.",
            "percentunit",
            {"{{connector}} {{stage}}": rate("omnifeed_stage_seconds_sum", by="connector, stage")},
            [(None, "green"), (0.8, "orange")],
            stack=True,
        ),
        graph(
            "Slow steps, 95th percentile",
            "How long one step of each stage takes. A Kafka transaction expires after 60 s by default.",
            "s",
            {"{{stage}}": f"histogram_quantile(0.95, {buckets})"},
            [(None, "green"), (10, "orange"), (60, "red")],
        ),
        graph(
            "Memory",
            "Resident memory of the largest instance. The line is the benchmark's target.",
            "bytes",
            {"{{connector}}": f"max by (connector) ({memory})"},
            [(None, "green"), (600_000_000, "orange")],
        ),
    ]


def kafka() -> list[Json]:
    return [
        graph(
            "Transactions by outcome",
            "Aborted transactions are redone. Fenced means that another instance took over. "
            "After an unknown outcome the checkpoint in Kafka decides.",
            "ops",
            {"{{outcome}}": rate("omnifeed_transactions_total", by="outcome")},
            stack=True,
        ),
        graph(
            "Source commits published",
            "Commits of the source that have reached Kafka. While catching up, many share one transaction.",
            "ops",
            {"{{connector}}": rate("omnifeed_commits_total")},
        ),
        graph(
            "Errors by kind",
            "Source and kafka errors are retried. A halt needs an operator. An internal error is a bug.",
            "ops",
            {"{{kind}}": rate("omnifeed_errors_total", by="kind")},
            stack=True,
        ),
    ]


def snapshots() -> list[Json]:
    published = of_owner("omnifeed_snapshot_rows_published")
    expected = of_owner("omnifeed_snapshot_rows_expected")
    return [
        graph(
            "Snapshot progress",
            "Rows published out of rows expected, for the first snapshot or a later one.",
            "percentunit",
            {"{{connector}}": f"clamp_max({published} / ({expected} > 0), 1)"},
            [(None, "blue"), (1, "green")],
            width=12,
            empty="No snapshot in this range",
        ),
        graph(
            "Snapshot rows",
            "Rows of the snapshot that are in Kafka, and rows in all.",
            "short",
            {"{{connector}} published": published, "{{connector}} expected": expected},
            width=12,
        ),
        graph(
            "Snapshot rows left",
            "Rows that each table's snapshot has yet to publish.",
            "short",
            {"{{connector}} {{type}}": of_owner("omnifeed_snapshot_rows_left", "connector, type")},
            width=12,
            empty="No snapshot in this range",
        ),
        graph(
            "Snapshot time left",
            "An estimate for each table, from the pace of its snapshot so far.",
            "s",
            {"{{connector}} {{type}}": of_owner("omnifeed_snapshot_seconds_left", "connector, type")},
            width=12,
            empty="No snapshot in this range",
        ),
    ]


def comparisons() -> list[Json]:
    by, legend = "connector, type, stage", "{{connector}} {{type}}: {{stage}}"
    done, expected = of_owner("omnifeed_comparison_done", by), of_owner("omnifeed_comparison_expected", by)
    return [
        graph(
            "Comparison progress",
            "How far each stage has got while a topic is compared with its table, as after a gap.",
            "percentunit",
            {legend: f"{done} / ({expected} > 0)"},
            width=12,
            empty="No comparison in this range",
        ),
        graph(
            "Compared rows",
            "Rows of the table, or records of the topic, that the stage has read.",
            "short",
            {legend: done},
            width=12,
            empty="No comparison in this range",
        ),
    ]


def branches() -> list[Json]:
    return [
        graph(
            "Followed branches",
            "The branches that source.branches follows beside the main one.",
            "short",
            {"{{connector}}": of_owner("omnifeed_branches")},
            width=12,
        ),
        graph(
            "Branches created, merged and deleted",
            "Records on the topic of the branches' lives, per second.",
            "ops",
            {"{{connector}} {{event}}": rate("omnifeed_branch_events_total", by="connector, event")},
            width=12,
        ),
    ]


def views() -> list[Json]:
    def view_graph(title: str, about: str, unit: str, name: str, steps: Steps = NEUTRAL) -> Json:
        queries = {"{{connector}} {{view}}": rate(name, by="connector, view")}
        return graph(title, about, unit, queries, steps, width=6, empty="No views")

    return [
        graph(
            "View events",
            "Events committed to each view's topic. Installing a view publishes snapshot rows.",
            "ops",
            {"{{view}} {{op}}": rate("omnifeed_view_events_total", by="view, op")},
            width=6,
            stack=True,
            empty="No views",
        ),
        view_graph(
            "View lookups",
            "Batched lookups that join a commit's changes to the rest of the path.",
            "ops",
            "omnifeed_view_lookups_total",
        ),
        view_graph(
            "View rows scanned",
            "Rows that the lookups read. This should follow the view's events, not the size of the graph.",
            "rowsps",
            "omnifeed_view_rows_scanned_total",
        ),
        view_graph(
            "Time per view",
            "Share of the clock spent keeping each view.",
            "percentunit",
            "omnifeed_view_seconds_total",
            [(None, "green"), (0.5, "orange")],
        ),
    ]


def variable(label: str, metric: str) -> Json:
    """Picks any of the values that the metric has for this label."""
    query = f"label_values({metric}, {label})"
    return {
        "name": label,
        "label": label.capitalize(),
        "type": "query",
        "datasource": DATA_SOURCE,
        "query": query,
        "definition": query,
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".+",
        "current": {"text": "All", "value": "$__all"},
    }


def render() -> str:
    variables = [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        variable("connector", "omnifeed_build_info"),
        variable("source", series("omnifeed_source_state")),
    ]
    rows = {
        "Health": health(),
        "Sources": sources(),
        "Events": events(),
        "Finding changes": scan(),
        "Time and memory": stages(),
        "Kafka": kafka(),
        "Snapshots": snapshots(),
        "Comparisons": comparisons(),
        "Branches": branches(),
        "Views": views(),
    }
    dashboard = {
        "uid": "omnifeed",
        "title": "omnifeed",
        "description": "Change data capture from OmniGraph graphs and Lance tables to Kafka",
        "tags": ["omnifeed", "cdc", "kafka"],
        "schemaVersion": 39,
        "version": 1,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": variables},
        "panels": lay_out(rows),
    }
    return json.dumps(dashboard, indent=2) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
