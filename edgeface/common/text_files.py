"""Reading text files in the encodings that editors and spreadsheet programs use."""

import math
import re
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from edgeface.common.errors import EdgefaceError, describe_error

MAX_TEXT_BYTES = 32 * 2**20
# A few accented names cannot distinguish one Latin code page from another, so only the commonest is a candidate.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_32", "cp1252", "cp1251"]
# This pattern matches Windows-1252 text that is also a plausible misreading of another code page.
_AMBIGUOUS_CHARACTER = re.compile(
    r"[^\0-\x7fÁÄÇÉÍÓÔÖÚÜßáäçéëíóôöúü“”…€°§\u2013\u2014\u2018\u2019]"  # Windows-1250 and 1254 share these.
    r"|(?<![aeiou])ë"  # Windows-1257 has ė at this byte.
    r"|(?<=[a-z])[\u2013\u2014\u2019](?=[a-ru-z])"  # Mac Roman has ñ, ó and í at these bytes.
)
SAVE_AS_UTF8_HINT = 'save it as UTF-8 text (in a spreadsheet program, as "CSV UTF-8")'


def read_text(path: Path) -> str:
    """Return the text of a UTF-8, UTF-16, UTF-32, Windows-1252 or Windows-1251 file, without its byte-order mark."""
    return str(_decode_file(path))


def find_ambiguous_characters(path: Path) -> set[str]:
    """Return the characters of `read_text(path)` that depend on the code page. A Unicode file has none."""
    match = _decode_file(path)
    return set() if match.encoding.startswith("utf") else set(_AMBIGUOUS_CHARACTER.findall(str(match)))


def _decode_file(path: Path) -> CharsetMatch:
    """Return the most plausible decoding of the file at `path`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise EdgefaceError(f"{path}: {describe_error(error)}") from error
    if len(data) > MAX_TEXT_BYTES:
        raise EdgefaceError(f"{path}: larger than the {MAX_TEXT_BYTES >> 20} MiB that a text file may have")
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # Valid UTF-8 is almost never accidental, but the library's ranking of short files does not allow for that.
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None or "\0" in str(match):
        raise EdgefaceError(f"{path}: not a text file in a known encoding; {SAVE_AS_UTF8_HINT}")
    return match
