"""The statistical test that stops a rollout. It uses an e-value, so it stays valid however often it is checked.

A rollout counts units: conversations, users or single root runs. If the label and the current versions fail equally
often, a bad unit belongs to the label with probability w, the label's share of the units. Each bad unit decides a fair
bet that the label fails k times as often, for three values of k. The evidence is the mean wealth of the three bets.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean

from retinue_registry.records.releases import STOPPING_EVIDENCE

_FAILURE_RATIOS = (1.5, 2.5, 5)
_PRIOR_UNITS = 1
_LARGEST_LOGARITHM = 100


@dataclass
class Tally:
    """A rollout's running totals. Each pair has the figure for the current versions first, and then the label's."""

    units: list[int] = field(default_factory=lambda: [0, 0])
    bad: list[int] = field(default_factory=lambda: [0, 0])
    cost: list[float] = field(default_factory=lambda: [0.0, 0.0])
    weighted_units: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """The number of units on each side, where each unit is weighted by the other side's share of the traffic.

    If trees on both sides are equally likely to run one of the label's agents, the two figures grow equally at any
    share.
    """
    log_wealth: list[float] = field(default_factory=lambda: [0.0] * len(_FAILURE_RATIOS))
    """The logarithm of each bet's wealth, in the order of `_FAILURE_RATIOS`."""

    @property
    def evidence(self) -> float:
        """The e-value for the claim that the label fails more often than the current versions. It starts at 1."""
        return fmean(math.exp(min(one, _LARGEST_LOGARITHM)) for one in self.log_wealth)

    @property
    def is_label_worse(self) -> bool:
        return self.evidence >= STOPPING_EVIDENCE

    def add_unit(self, on_label: bool, share: float) -> None:
        """Count a new unit (a conversation, user or root run) for a rollout's label, or else for the current versions.

        `share` is the label's share of the traffic, from 0 to 1, when the unit ran.
        """
        self.units[on_label] += 1
        self.weighted_units[on_label] += 1 - share if on_label else share

    def add_moved_unit(self) -> None:
        """Count for the label a unit (a conversation or user) that ran the current versions until the rollout grew.

        The unit adds no weight to the statistical test, because its move to the label was not chosen at random.
        """
        self.units[True] += 1

    def add_bad(self, on_label: bool, share: float) -> None:
        """Count a unit (a conversation, user or root run) that went wrong, and update the evidence against the label.

        `on_label` says whether the unit ran the label's versions or the current ones. `share` is the label's share of
        the traffic, from 0 to 1. If the unit is also new, call this method before `add_unit`.
        """
        self.bad[on_label] += 1
        w = self._share_of_units(share)
        for at, k in enumerate(_FAILURE_RATIOS):
            self.log_wealth[at] += math.log((k if on_label else 1) / (k * w + 1 - w))

    def _share_of_units(self, share: float) -> float:
        """Estimate the fraction of a rollout's units (conversations, users or root runs) that ran the label's versions.

        `share` is the label's share of the traffic, from 0 to 1, and the estimate is never lower. It is higher if trees
        on the label run its agents more often, because only such trees are counted.
        """
        current, label = (weight + _PRIOR_UNITS for weight in self.weighted_units)
        weighted = share * max(label / current, 1)
        return weighted / (weighted + 1 - share)
