"""The labels, error messages and text formatters of the console's pages."""

from edgeface.common import display_text
from edgeface.common.datetimes import format_in_zone
from edgeface.common.display_text import ODDS_EXPLANATION as ODDS_EXPLANATION
from edgeface.common.display_text import OUTCOME_DESCRIPTIONS as OUTCOME_DESCRIPTIONS
from edgeface.common.display_text import STATE_LABELS as STATE_LABELS
from edgeface.common.errors import describe_error
from edgeface.gallery.people import Person
from edgeface.recognition.events import Event

QUEUE_FILTER_LABELS = {
    "mine": "For me to review",
    "all": "Everything",
    **STATE_LABELS,
    "held": "On hold",
    "due": "About to be erased",
}
VERDICT_LABELS = {"same": "Same person", "different": "Different person", "unsure": "Can't tell"}
CAMERA_STATE_LABELS = {
    "starting": "Starting",
    "started": "Running",
    "lost": "No video",
    "idle": "Idle",
    "finished": "Ended",
    "failed": "Failed",
}
PEOPLE_FILTER_LABELS = {"all": "Everyone", "held": "With a held photo", "expired": "Expired"}
# This maps a form field's name to the message that is displayed when its value cannot be parsed.
FIELD_ERRORS = {
    "since": "“Since” must be a date, such as 2027-06-30.",
    "until": "“Until” must be a date, such as 2027-06-30.",
    "expires": "The expiry must be a date, such as 2027-06-30, or empty for never.",
    "start": "The start must be a date and a time, such as 2027-06-30T18:00:00.",
    "days": "The period must be a whole number of days.",
    "record": "A record's number must be a whole number.",
}
UNKNOWN_FILTER_ERROR = "This address has a filter that the console does not know."


def get_event_warnings(event: Event) -> list[str]:
    """Return the warnings that a reviewer sees about the images and candidates of `event`."""
    return display_text.list_warnings(event.reasons, event.quality, event.looks, len(event.candidates))


def format_search_status(person: Person) -> str:
    return "Searched for" if person.matched else "Expired" if person.expired else "Not searched for"


def format_upload_error(error: OSError) -> str:
    return f"nothing was done, because the console could not store the upload: {describe_error(error)}"


def format_expiry(expiry_utc: str | None) -> str:
    return format_in_zone(expiry_utc) if expiry_utc else "never"


def format_sentence(message: str) -> str:
    """Capitalise an error message and end it with a full stop. A leading file name keeps its case."""
    first_word, _, _ = message.partition(" ")
    return (message[0].upper() + message[1:] if first_word.isalpha() else message) + "." * (not message.endswith("."))
