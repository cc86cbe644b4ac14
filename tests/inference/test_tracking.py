import numpy as np
import pytest

from panet_d2.data.inputs import Frame, Input, files_in
from panet_d2.inference.pipeline import Result
from panet_d2.inference.tracking import TrackTable, tracked


def box(x, y, side=20, score=0.9, kind=0, **more):
    return {"class_index": kind, "score": score, "bbox": [x, y, side, side], **more}


def follow(frames, sources=None):
    results = [
        Result(Frame(source, number=number), detections)
        for number, (detections, source) in enumerate(
            zip(frames, sources or [Input()] * len(frames), strict=True)
        )
    ]
    table = TrackTable()
    for given, result in zip(results, tracked(results, [0.5, 0.5]), strict=True):
        assert result is given
        table.add(result.frame, [d for d in result.detections if d["score"] >= 0.5])
    return table


@pytest.mark.parametrize("speed", [1.5, 4, 9])
def test_crossing_objects_keep_their_ids(speed):
    """Three meet in one point, where those behind are hidden. The boxes are noisy."""
    random, frames = np.random.default_rng(0), []
    for time in np.arange(-90, 90, speed):
        places = [(time, 0.0), (-time, 2.0), (0.5 * time, time)]
        seen = [
            n
            for n, p in enumerate(places)
            if all(np.hypot(*np.subtract(p, q)) > 10 for q in places[:n])
        ]
        frames.append([box(*(places[n] + random.normal(200, 0.7, 2)), truth=n) for n in seen])
    assert min(map(len, frames)) == 1
    assert follow(frames).named_counts("ab") == {"a": 3}
    # Where all are in one place, nothing tells which is in front.
    assert len({(d["truth"], d["track"]) for found in frames if found[1:] for d in found}) == 3


def test_flickers_weak_spells_and_a_wavering_class():
    frames = [
        [box(2 * t, 0, score=0.2 if 10 <= t < 50 else 0.9, kind=int(t > 1))] for t in range(60)
    ]
    frames[5].append(box(200, 200))  # A false detection, for one frame.
    for found in frames:
        found.append(box(300, 300, score=0.3))  # It never reaches the threshold.
    table = follow(frames)
    assert table.named_counts("ab") == {"b": 1}
    assert {d.get("track") for found in frames for d in found[1:]} == {None}
    assert (table.tracks[1].first.number, table.tracks[1].last.number) == (0, 59)


def test_each_sequence_has_its_own_objects_however_short(tmp_path):
    sources = [Input(tmp_path / "a.mp4")] * 4 + [Input(tmp_path / "b.mp4")] * 2
    frames = [[box(0, 0)] for _ in sources]
    follow(frames, sources)
    assert [found[0]["track"] for found in frames] == [1, 1, 1, 1, 2, 2]


def test_a_folders_frames_go_by_their_numbers(tmp_path):
    names = ["t9.png", "t10.png", "u.png", "t.mp4", "t5/a.png"]
    (tmp_path / "t5").mkdir()
    for name in names:
        (tmp_path / name).touch()
    assert files_in(tmp_path, in_sequence=True) == [tmp_path / name for name in names]
