"""The outcomes of one scenario, side by side. It needs the extra `plot`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from dsec_sched.simulation.outcome import Outcome
from dsec_sched.simulation.scenario import Scenario

# Told apart without colour too, and where they lie on top of each other.
_STYLES = {
    "dsec": ("#0072b2", "-"),
    "no-history": ("#009e73", "--"),
    "random": ("#d55e00", "-."),
    "round-robin": ("#555555", ":"),
}


def draw(scenario: Scenario, outcomes: Sequence[Outcome], path: Path) -> None:
    figure = Figure(figsize=(12, 7.5), dpi=110, layout="constrained")
    figure.suptitle(f"Simulated: {scenario.describe()}", wrap=True)
    waits, memory, fullest, cold = panels = figure.subplots(2, 2).flatten()
    for outcome in outcomes:
        colour, dashes = _STYLES[outcome.policy]
        style = {"color": colour, "linestyle": dashes, "label": outcome.policy}
        moments = outcome.timeline
        times = [each.time for each in moments]
        for delays in outcome.wait, outcome.ready:
            if delays and delays.curve:
                waits.plot(*zip(*delays.curve, strict=True), **style)
        memory.plot(times, [each.mean for each in moments], **style)
        lowest, highest = [each.emptiest for each in moments], [each.fullest for each in moments]
        memory.fill_between(times, lowest, highest, color=colour, alpha=0.12, linewidth=0)
        fullest.plot(times, [each.imbalance for each in moments], **style)
        cold.plot(times, [each.cold_starts for each in moments], **style)

    whose = "the burst" if scenario.burst else "creates"
    waits.set(title=f"Share of {whose} admitted (left) and running (right)", xlabel="seconds since arriving")
    waits.set_xlim(left=0)
    memory.set(title="Share of a node's budget held: mean and range")
    fullest.set(title="The fullest node, above the mean")
    fullest.set_ylim(bottom=0)
    cold.set(title="Cold starts so far")
    cold.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for panel in waits, memory, fullest:
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    for panel in memory, fullest, cold:
        panel.set(xlabel="seconds", xlim=(0, scenario.seconds))
        if scenario.burst:
            panel.axvline(scenario.burst_at, color="grey", linewidth=0.8, label="the burst")
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    lines, labels = cold.get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(path)
