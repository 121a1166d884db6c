"""A saved view of MLflow's runs page: one comparison's runs, with columns and charts chosen.

The UI keeps its views in experiment tags. No API writes them, so a browser test pins the format.
"""

import json
from collections.abc import Sequence
from typing import Any

from meshrun.formats.comparable import BITS, LOSS, common_measure, lower_is_better
from meshrun.formats.record import Record

_METRIC = "metrics."
_OF_IMAGES = ["validation_accuracy", "test_accuracy", "images_per_second"]
# The UI adds a chart of every other metric to the one of its own name.
_SECTIONS = [
    {"name": "Settings and results", "columns": 1},
    {"name": "Model metrics", "columns": 2},
]


def tag(key: str) -> str:
    return f"mlflow.sharedViewState.{key}"


def link(ui: str, experiment_id: str, key: str, *, charts: bool) -> str:
    mode = "&compareRunsMode=CHART" * charts
    query = f"workflowType=machine_learning&viewStateShareKey={key}{mode}"
    return f"{ui}/#/experiments/{experiment_id}/runs?{query}"


def metrics_for(children: Sequence[Record]) -> list[str]:
    """For a view of runs on text: what ranks them, their test score, and their speed."""
    if not all(child.text for child in children):
        return []
    if not any(child.is_language_model for child in children):
        scores = _OF_IMAGES[:2]
    elif common_measure(children) == BITS:
        scores = [BITS, "test_bits_per_byte"]
    else:
        scores = [LOSS, "test_perplexity"]
    return [_METRIC + name for name in (*scores, "tokens_per_second")]


def comparison_view(record: Record, run_id: str, shown: Sequence[str]) -> str:
    """`record` is the parent run's.

    `shown` are the parameters in which its children differ, and then what `metrics_for` gave.
    """
    parameters = [name for name in shown if not name.startswith(_METRIC)]
    named = [name.removeprefix(_METRIC) for name in shown[len(parameters) :]]
    ranking, test, speed = named or _OF_IMAGES
    metrics = [ranking, test, speed, "compile_seconds"]
    curves = ["loss", LOSS if named else "throughput"]
    cards: list[dict[str, Any]] = [
        {
            "type": "PARALLEL",
            "selectedParams": parameters,
            "selectedMetrics": [ranking, speed],
            "showAllRuns": True,
        },
        *({"type": "LINE", "metricKey": name, "xAxisKey": "step"} for name in curves),
        *({"type": "BAR", "metricKey": name} for name in (speed, test)),
    ]
    columns = [f"params.`{name}`" for name in parameters] + [f"metrics.`{m}`" for m in metrics]
    widths = {"attributes.`Run Name`": 330} | {
        name: 30 + 7 * max(10, len(name.split("`")[1])) for name in columns
    }
    state = {
        "searchFilter": f"tags.mlflow.parentRunId = '{run_id}'",
        # In order of time, the UI would fold the runs away under their parent.
        "orderByKey": f"metrics.`{ranking}`",
        "orderByAsc": lower_is_better(ranking),
        "columnOrder": list(widths),
        "columnWidths": widths,
        "selectedColumns": columns,
        "runsHiddenMode": "FIRST_20_RUNS",
        "isAccordionReordered": True,
        "compareRunSections": [
            each | {"uuid": each["name"], "display": True, "isReordered": True}
            for each in _SECTIONS
        ],
        "compareRunCharts": [
            card | {"uuid": f"meshrun-{at}", "metricSectionId": _SECTIONS[min(at, 1)]["name"]}
            for at, card in enumerate(cards)
        ],
    }
    created = round(record.created * 1000)
    return json.dumps({"name": record.name, "createdAt": created, "state": json.dumps(state)})
