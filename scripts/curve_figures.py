"""The manual's table and plot of the runs that scripts/loss_curves.py has recorded."""

from pathlib import Path

from gradgate.oracle.spec.optimizers import BY_NAME
from scripts.markdown import table
from scripts.record_figure import Report


def final_loss(run: Report) -> float:
    return float(run["curve"][-1][1])


def kind_of(run: Report) -> tuple[str, ...]:
    return run["model"], run["optimizer"], run["precision"]


def best(report: Report, kind: tuple[str, ...]) -> Report:
    return min((run for run in report.values() if kind_of(run) == kind), key=final_loss)


def baseline(report: Report, model: str) -> Report:
    return best(report, (model, "adamw", "fast"))


def settings(run: Report) -> list[str]:
    return [
        BY_NAME[run["optimizer"]].title,
        run["precision"],
        f"{run['lr']:g}",
        str(run["seed"]),
    ]


def times(report: Report) -> str:
    def row(run: Report) -> list[str]:
        whole, goal = baseline(report, run["model"])["curve"][-1]
        shares = (f"{seconds / whole:.0%}" for seconds, loss in run["curve"] if loss <= goal)
        figures = f"{run['curve'][-1][0]:.0f} s", f"{final_loss(run):.4f}", next(shares, "never")
        return [run["model"], *settings(run), *figures]

    devices = "; ".join(sorted({f"`{x['model']}` on an {x['device']}" for x in report.values()}))
    headings = ["Model", "Optimiser", "Precision", "Rate", "Seed", "Time", "Loss", "To AdamW's"]
    return f"{devices}.\n\n{table(headings, map(row, report.values()))}"


def plot(report: Report, path: Path) -> None:
    """Draws a panel for each model, with its best runs, less their steep first sixth."""
    from matplotlib.figure import Figure

    models = sorted({run["model"] for run in report.values()})
    figure = Figure((6 * len(models), 3.6), layout="constrained")
    for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
        for kind in sorted({kind_of(run) for run in report.values() if run["model"] == model}):
            run = best(report, kind)
            points = run["curve"][len(run["curve"]) // 6 :]
            axes.plot(*zip(*points, strict=True), label="{}, {}, rate {}".format(*settings(run)))
        axes.axhline(final_loss(baseline(report, model)), color="grey", linewidth=0.8, ls=":")
        axes.set(title=model, xlabel="seconds", ylabel="held-out loss")
        axes.legend(frameon=False)
    figure.savefig(path, metadata={"Software": None})
