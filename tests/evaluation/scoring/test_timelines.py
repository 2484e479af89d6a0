"""Tests of the timelines in a replay's report."""

from pathlib import Path

from edgeface.evaluation.scoring.ground_truth import Appearance
from edgeface.evaluation.scoring.metrics import ScoredEncounter
from edgeface.evaluation.scoring.timeline import build_timelines
from edgeface.recognition.events import Candidate


def test_timeline_shows_hits_misses_and_false_alerts_but_no_name_below_threshold():
    def make_encounter(start, end, person, fpir):
        top_match = Candidate(1, person, 0.5, fpir)
        return ScoredEncounter(start, end, [top_match], [(end, top_match)])

    clip = Path("/footage/a.mp4")
    truth = [Appearance(clip, "Ann", True, 0, 4), Appearance(clip, "Bob", True, 2, 6), Appearance(clip, "x", False, 8)]
    encounters = {make_encounter(1, 3, "Ann", 1e-5): "candidate", make_encounter(2, 5, "Bob", 0.3): "unknown"}
    encounters[make_encounter(8, 9, "Cy", 1e-4)] = "withdrawn"
    (timeline,) = build_timelines(truth, {clip: encounters}, {clip: 10}, 0.001)
    bands = [
        [[(bar.kind, bar.name, bar.left, bar.width) for bar in lane] for lane in band]
        for band in timeline.bands.values()
    ]
    assert bands == [
        [[("found", "Ann", 0, 40), ("stranger", "x", 80, 20)], [("missed", "Bob", 20, 40)]],
        [[("candidate", "Ann", 10, 20), ("false alert", "Cy", 80, 10)], [("unknown", "", 20, 30)]],
    ]
    assert (timeline.clip, timeline.summary) == ("a.mp4", "found 1, missed 1, false alerts 1")
