"""Cutting the footage for candidates' excerpts from a camera's packet buffer.

Footage is sent with the alert, and then packet by packet, so that an excerpt does not depend on the camera, the
connection or the worker outlasting it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from edgeface.common.options import EXCERPT_MARGIN_SECONDS
from edgeface.media.streams.packet_buffer import BufferedPacket, PacketBuffer
from edgeface.pipeline.source_pipeline import PipelineOutput
from edgeface.recognition.results import Recognition
from edgeface.runtime.messages import ExcerptFootage

_MAX_REORDER_SECONDS = 0.5  # With B-frames, a packet may arrive after one whose time is this much later.


@dataclass
class _Cut:
    """The unsent packets around one best shot."""

    encounter_id: str
    best_shot_time: float  # Seconds since the source's first frame.
    epoch: float  # Monotonic capture time of the source's first frame.
    packets: list[BufferedPacket] = field(default_factory=list)
    last_sequence_number: int = -1
    is_complete: bool = False

    def collect_packets(self, buffer: PacketBuffer) -> None:
        """Append the packets of `buffer` that the excerpt needs and that have not been collected."""
        if self.is_complete:
            return
        center_time = self.epoch + self.best_shot_time
        for packet in buffer.get_packets_since(center_time - EXCERPT_MARGIN_SECONDS):
            if packet.time > center_time + EXCERPT_MARGIN_SECONDS + _MAX_REORDER_SECONDS:
                self.is_complete = True
                return
            if packet.sequence_number > self.last_sequence_number:
                self.packets.append(packet)
                self.last_sequence_number = packet.sequence_number


class FootageCutter:
    """Sends the footage for the excerpts of one camera connection."""

    def __init__(self, buffer: PacketBuffer, send_footage: Callable[[ExcerptFootage], None]) -> None:
        self._buffer, self._send_footage = buffer, send_footage
        self._active_cuts: list[_Cut] = []  # Cuts for reported candidates. Their packets are sent as they arrive.
        # Cuts for encounters whose final decision would need an excerpt, by encounter ID. That decision may come long
        # after the best shot has left the buffer.
        self._retained_cuts: dict[str, _Cut] = {}
        self._person_id_by_alert: dict[str, str | None] = {}  # The top candidate of each open alert.

    def update_cuts(self, output: PipelineOutput, epoch: float) -> None:
        """Start the cuts that `output` needs. Call it directly after `output` has been reported."""
        for recognition in output.recognitions:
            if self._needs_excerpt(recognition):
                self._active_cuts.append(self._get_or_create_cut(recognition, epoch))
            self._retained_cuts.pop(recognition.encounter_id, None)
            if recognition.final:
                self._person_id_by_alert.pop(recognition.encounter_id, None)
            else:
                self._person_id_by_alert[recognition.encounter_id] = recognition.candidates[0].person_id
        for encounter_id, preview in output.previews.items():
            if preview and self._needs_excerpt(preview):
                self._retained_cuts[encounter_id] = self._get_or_create_cut(preview, epoch)
            else:
                self._retained_cuts.pop(encounter_id, None)
        self.forward_packets()

    def forward_packets(self) -> None:
        """Collect the buffer's new packets, and send those of reported candidates. Call it for each packet."""
        for cut in (*self._active_cuts, *self._retained_cuts.values()):
            cut.collect_packets(self._buffer)
        for cut in self._active_cuts:
            if cut.packets or cut.is_complete:
                video = replace(self._buffer.empty_video, packets=tuple(cut.packets), time_origin=cut.epoch)
                self._send_footage(ExcerptFootage(cut.encounter_id, cut.best_shot_time, video, cut.is_complete))
                cut.packets = []
        self._active_cuts = [cut for cut in self._active_cuts if not cut.is_complete]

    def _needs_excerpt(self, recognition: Recognition) -> bool:
        """Return whether `recognition` has a top candidate for whom no footage of this encounter has been sent."""
        alerted_person_id = self._person_id_by_alert.get(recognition.encounter_id, "")
        return bool(recognition.crops) and recognition.candidates[0].person_id != alerted_person_id

    def _get_or_create_cut(self, recognition: Recognition, epoch: float) -> _Cut:
        """Return the retained cut around the best shot of `recognition`, or a new cut if there is none."""
        best_shot_time = recognition.best_sample.observation.time
        cut = self._retained_cuts.get(recognition.encounter_id)
        if cut and cut.best_shot_time == best_shot_time:
            return cut
        return _Cut(recognition.encounter_id, best_shot_time, epoch)
