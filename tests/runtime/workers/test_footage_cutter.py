"""Tests of the footage that a live worker sends for excerpts."""

from contextlib import closing
from dataclasses import replace

import av
import pytest

from edgeface.media.streams.camera import Camera
from edgeface.media.streams.packet_buffer import PacketBuffer
from edgeface.pipeline.source_pipeline import PipelineModels, PipelineOutput
from edgeface.runtime.messages import Assignment
from edgeface.runtime.search import GallerySearch
from edgeface.runtime.workers.control_block import FixedControl
from edgeface.runtime.workers.footage_cutter import FootageCutter
from edgeface.runtime.workers.worker import Worker
from edgeface.storage.database import Gallery


@pytest.fixture
def final_decisions(gallery, clips):
    """A worker's final recognitions for the clip of Hopper and a stranger, by decision."""
    with closing(Gallery(gallery)) as store:
        search, messages = GallerySearch(store, store.resolve_pack(None, None), 0.001, "live"), []
    assignment = Assignment(Camera(source=str(clips / "both.mp4")), "cpu", search.criteria, False)
    Worker(assignment, PipelineModels.load(search.pack), FixedControl(search.index), messages.append).run()
    recognitions = [recognition for message in messages for recognition in getattr(message, "recognitions", [])]
    return {recognition.decision: recognition for recognition in recognitions if recognition.final}


def cut_footage(clip, recognition, outputs_by_second):
    """Buffer a key frame each second for a minute, with the best shot at 5 s. Return the times of the packets sent."""
    messages, epoch = [], 5 - recognition.best_sample.observation.time
    with av.open(str(clip)) as container:
        buffer, packet = PacketBuffer(container.streams.video[0], False), next(container.demux(video=0))
        cutter = FootageCutter(buffer, messages.append)
        for second in range(60):
            buffer.add_packet(packet, second + 0.25)
            cutter.update_cuts(outputs_by_second.get(second, PipelineOutput()), epoch)
    return [int(packet.time) for message in messages for packet in message.video.packets]


def test_footage_is_sent_once_for_an_alert_and_its_final_decision(clips, final_decisions):
    final = final_decisions["candidate"]
    outputs = {5: PipelineOutput([replace(final, final=False)]), 9: PipelineOutput([final])}
    assert cut_footage(clips / "both.mp4", final, outputs) == [2, 3, 4, 5, 6, 7]


def test_footage_is_retained_for_a_final_decision_after_the_buffer_rolls_over(clips, final_decisions):
    final = final_decisions["candidate"]
    outputs = {5: PipelineOutput(previews={final.encounter_id: final}), 55: PipelineOutput([final])}
    assert cut_footage(clips / "both.mp4", final, outputs) == [2, 3, 4, 5, 6, 7]


def test_no_footage_is_sent_for_a_preview(clips, final_decisions):
    final = final_decisions["candidate"]
    assert cut_footage(clips / "both.mp4", final, {5: PipelineOutput(previews={final.encounter_id: final})}) == []


def test_no_footage_is_sent_for_a_stranger(clips, final_decisions):
    final = final_decisions["unknown"]
    assert cut_footage(clips / "both.mp4", final, {5: PipelineOutput([final])}) == []
