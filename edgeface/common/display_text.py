"""User-facing text for an event's values and warnings, written for non-specialists."""

from collections.abc import Sequence
from typing import Protocol

REASON_DESCRIPTIONS = {
    "small": "The face is small in the picture, so it has little detail.",
    "blurred": "The face is out of focus, or smeared by movement.",
    "turned": "The face is turned away from the camera.",
    "exposure": "The picture is too dark, washed out or grainy.",
    "eyes_covered": "The eyes seem to be covered, as by sunglasses.",
    "mouth_covered": "The lower face seems to be covered, as by a mask.",
    "forehead_covered": "The forehead is covered, or out of the picture.",
    "landmarks": "The eyes, nose and mouth were hard to place. The face may be partly covered.",
}
STATE_LABELS = {
    "new": "Not reviewed",
    "second": "Needs a second review",
    "confirmed": "Confirmed",
    "rejected": "Rejected",
    "unresolved": "Unresolved",
    "withdrawn": "Withdrawn",
    "lapsed": "Lapsed",
}
OUTCOME_DESCRIPTIONS = {
    "confirmed": "Two reviewers agree that this is the same person.",
    "rejected": "Two reviewers agree that this is someone else.",
    "unresolved": "The reviewers differ, or could not tell. It does not count as confirmed.",
    "withdrawn": "This person is no longer a candidate here, so there is nothing to review.",
    "lapsed": "The pictures were erased before two people had reviewed them.",
}
ODDS_EXPLANATION = (
    "Stranger odds say how often someone who is not enrolled would score this high. "
    "They are not the chance that this match is wrong."
)
_LOW_QUALITY_THRESHOLD = 0.4  # An event gets a warning if its best sample's quality is below this.
REDACTION_NOTICE = (
    "Everything is softened but the candidate's face, and that too wherever it is not surely the same face."
)
_TIME_SOURCE_DESCRIPTIONS = {
    "tag": "From the file's tag",
    "end_tag": "From the file's tag, which is of its end",
    "local_tag": "From the file's tag, which is in local time",
    "name": "From the file's name, which may leave out the seconds",
    "segment": "From the segment before",
    "given": "Given by a user",
}


class _RecordingStartLike(Protocol):
    """The attributes of `RecordingStart` that this module reads. It may not import the media layer."""

    @property
    def source(self) -> str | None: ...
    @property
    def note(self) -> str | None: ...


def describe_time_source(mode: str, utc: str | None, start: _RecordingStartLike | None) -> str:
    """Describe the source of a sighting's `utc` time, or why the time is unknown."""
    if mode == "live":
        return "From this machine's clock"
    description = _TIME_SOURCE_DESCRIPTIONS.get((start and start.source) or "given", "") if utc else "Unknown"
    return f"{description}; {start.note}" if start and start.note else description


def format_truncated_list(
    items: Sequence[object], max_count: int, separator: str = ", ", last_separator: str = " "
) -> str:
    """Join the first `max_count` of `items`. If any are omitted, append `last_separator` and "and N more"."""
    suffix = f"{last_separator}and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return separator.join(map(str, items[:max_count])) + suffix


def format_location(location: tuple[float, float]) -> str:
    """Format (latitude, longitude) as decimal degrees, which map applications accept."""
    return "{:.5f}, {:.5f}".format(*location)


def list_warnings(reasons: Sequence[str], quality: float, sample_count: int, candidate_count: int) -> list[str]:
    """Return the warnings about an event that a reviewer should see, as sentences."""
    warnings = [REASON_DESCRIPTIONS.get(reason, reason) for reason in reasons]
    if not warnings and quality < _LOW_QUALITY_THRESHOLD:
        warnings.append("Even the best picture is of poor quality.")
    if sample_count == 1:
        warnings.append("The score rests on a single picture.")
    if candidate_count > 1:
        warnings.append("More than one enrolled person scored high enough, and at most one of them can be right.")
    return warnings


def format_odds(fpir: float, min_measured_fpir: float = 0) -> str:
    """Format `fpir` as "1 in N". A rate below `min_measured_fpir` is shown only as "< 1 in N" for that limit."""
    return f"{'< ' * (fpir < min_measured_fpir)}1 in {float(f'{1 / max(fpir, min_measured_fpir):.2g}'):,.0f}"


def append_video_stream(text: str, stream_index: int | None) -> str:
    """Return `text` followed by the video stream of a file that has several, or unchanged if `stream_index` is None."""
    return text if stream_index is None else f"{text} (video stream {stream_index})"


def format_clip_time(seconds: float, decimals: int = 1) -> str:
    """Format an offset within a clip as m:ss or h:mm:ss, with `decimals` decimal places."""
    minutes, seconds = divmod(round(seconds, decimals), 60)
    hours, minutes = divmod(int(minutes), 60)
    width = 3 + decimals if decimals else 2
    return (f"{hours}:{minutes:02}" if hours else str(minutes)) + f":{seconds:0{width}.{decimals}f}"
