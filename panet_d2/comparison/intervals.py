"""A 95% interval for a difference, over both the choice of images and the seeds."""

import math
from typing import TypedDict

import numpy as np

__all__ = ["Difference", "difference"]

_FEWEST_RESAMPLES = 20


class Difference(TypedDict):
    value: float
    low: float
    high: float
    verdict: str


def difference(model: np.ndarray, baseline: np.ndarray) -> Difference:
    """Each is (seeds, 1 + resamples): the score on the whole set, then on the same resamples.

    The bootstrap already holds each seed's own luck with the images, so only the seeds' spread
    beyond that is added. With one seed, the interval covers the images alone.
    """
    from scipy.special import stdtrit  # Here, so that no other command holds it in memory.

    paired = model - baseline
    value, seeds = float(paired[:, 0].mean()), len(paired)
    shifts = paired[:, 1:] - paired[:, :1]
    shifts = shifts[:, np.isfinite(shifts).all(0)]  # A resample may lack a rare class.
    if not math.isfinite(value) or shifts.shape[1] < _FEWEST_RESAMPLES:
        return {"value": value, "low": math.nan, "high": math.nan, "verdict": "too few objects"}
    variance, freedom = shifts.mean(0).var(ddof=1), 1000.0
    if seeds > 1:
        own_luck = shifts.var(0, ddof=1).mean() / seeds
        from_seeds = paired[:, 0].var(ddof=1) / seeds
        if from_seeds > own_luck:
            variance += from_seeds - own_luck
            # Welch and Satterthwaite's approximation.
            freedom = float(np.clip((seeds - 1) * (variance / from_seeds) ** 2, seeds - 1, freedom))
    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)  # By Student's t.
    verdict = "better" if value > margin else "worse" if value < -margin else "no clear difference"
    return {"value": value, "low": value - margin, "high": value + margin, "verdict": verdict}
