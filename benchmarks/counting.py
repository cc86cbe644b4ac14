"""Count errors with thresholds that were chosen on other images, and what suppression does to AP.

Usage: python benchmarks/counting.py MODEL VAL. Each half of VAL is counted with the thresholds of
the other half, over 20 random splits.
"""

import copy
import sys

import numpy as np

from panet_d2 import Predictor, read_dataset
from panet_d2.evaluation.counts import count_scores, thresholds_for
from panet_d2.evaluation.errors import match_images
from panet_d2.evaluation.loop import detect_all, score_detections
from panet_d2.evaluation.thresholds import choose_thresholds
from panet_d2.inference.counting import suppress_duplicates

SPLITS, OVERLAP = 20, 0.1


def main(model: str, data: str) -> None:
    predictor, dataset = Predictor(model, ["TEST.MASK_NMS_THRESH", 0.0]), read_dataset(data)
    card = predictor.card
    plain = detect_all(predictor.model, card, dataset)
    suppressed = copy.deepcopy(plain)
    for found in suppressed:
        suppress_duplicates(found, OVERLAP)
    before, after = (score_detections(card, dataset, d)["segm"]["AP"] for d in (plain, suppressed))
    print(f"mask AP: {before:.2f}, and with suppression {after:.2f}")
    fixed = count_scores(dataset, match_images(dataset, plain), [0.5] * len(dataset.classes))
    print(f"at 0.5, unsuppressed: {fixed['count_error']:+.1f}%, F1 {fixed['F1']:.1f}")

    random, totals, halves, f1 = np.random.default_rng(0), [], [], []
    for _ in range(SPLITS):
        parts = [
            (dataset.with_records([dataset.records[i] for i in own]), [suppressed[i] for i in own])
            for own in np.array_split(random.permutation(len(plain)), 2)
        ]
        scores = []
        for chosen_on, (part, detections) in (parts, parts[::-1]):
            card.thresholds = choose_thresholds(card, [chosen_on])
            outcomes = match_images(part, detections)
            scores.append(count_scores(part, outcomes, thresholds_for(part, card)))
        totals.append(abs(100 * sum(s["counted"] for s in scores) / fixed["objects"] - 100))
        halves += [abs(s["count_error"]) for s in scores]
        f1 += [s["F1"] for s in scores]
    print(f"both halves: off by {np.mean(totals):.1f}% on average, {max(totals):.1f}% at most")
    print(f"one half: off by {np.mean(halves):.1f}% on average, F1 {np.mean(f1):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
