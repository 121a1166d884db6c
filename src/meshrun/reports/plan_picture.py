"""A plan as a picture: each array is a bar, cut into shards that name their devices."""

from pathlib import Path

from matplotlib import colormaps

from meshrun.reports.canvas import canvas
from meshrun.sharding import tiles
from meshrun.sharding.plan import Plan, Spec, format_shape, format_spec

_MOST_VARIABLES = 36
_MOST_LABELS = 16


def draw_plan(plan: Plan, path: Path, batch: str) -> None:
    shown = plan.variables
    if len(shown) > _MOST_VARIABLES:
        largest = sorted(shown, key=lambda v: (v.replicated, -plan.bytes_of(v)))[:_MOST_VARIABLES]
        shown = [variable for variable in shown if variable in largest]
    share = f"{plan.batch_size // plan.ways(plan.batch_axes)} a device"
    rows: list[tuple[str, Spec, str]] = [
        (f"{batch}  {plan.batch_size}", plan.batch_spec, share),
        *(
            (
                f"{v.path}  {format_shape(v.shape)}",
                v.spec,
                "replicated"
                if v.replicated
                else f"{format_shape(v.shard_shape)}  {format_spec(v.spec)}",
            )
            for v in shown
        ),
        (f"predictions  {plan.batch_size}", plan.batch_spec, share),
    ]

    with canvas(path, 10, 1 + 0.27 * len(rows)) as figure:
        axes = figure.subplots()
        for row, (_, spec, _) in enumerate(rows):
            shards = tiles.holders(plan, spec)
            labels = tiles.abridged(shards, _MOST_LABELS)
            colours = [colormaps["Set3"](devices[0] % 8) for devices in shards]
            if len(labels) < len(shards):
                colours = [*colours[:2], (0.97, 0.97, 0.97, 1), colours[-1]]
            bars = axes.barh(
                row,
                1 / len(labels),
                left=[index / len(labels) for index in range(len(labels))],
                color=colours if len(shards) > 1 else "#ececec",
                edgecolor="white",
            )
            axes.bar_label(bars, labels, label_type="center", size=8)
        names, _, shard_notes = zip(*rows, strict=True)
        axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xticks=[])
        axes.set_yticks(range(len(rows)), names)
        right = axes.secondary_yaxis("right")
        right.set_ticks(range(len(rows)), shard_notes)
        for side in (axes, right):
            side.tick_params(length=0)
            side.spines[:].set_visible(False)
        hidden = len(plan.variables) - len(shown)
        axes.set_xlabel(
            "Each bar is an array, cut into its shards. The numbers are the devices that hold each."
            + (f"\n{hidden} more variables are in plan.json." if hidden else "")
        )
        figure.suptitle(plan.summary(), size=11)
