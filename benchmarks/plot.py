"""Each result beside its target."""

from matplotlib.figure import Figure


def draw(rows, path):
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colors = ["seagreen" if row["met"] else "firebrick" for row in rows]
    axes.barh(
        [row["work"] for row in rows], [row["margin"] - 1 for row in rows], left=1, color=colors
    )
    axes.axvline(1, color="black")
    axes.invert_yaxis()
    axes.set(xscale="log", xlim=(0.03, 30), xlabel="times better than the target")
    figure.savefig(path)
