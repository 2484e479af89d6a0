"""Detection of skipped files in a directory that could contain footage or a photo that should have been searched."""

import re
from pathlib import Path

from edgeface.common.errors import describe_error

_HEADER_BYTES = 4096
_MIN_FOOTAGE_BYTES = 2**14  # A smaller file of an unknown type is assumed to be an index or a settings file.

_VIDEO_SIGNATURE = re.compile(
    rb"""
    ....(ftyp(?!hei|hev|mif|msf|avi[fs]|crx|jp2|jxl|M4[ABP])|moov|moof|mdat|styp)  # MP4, unless a photo or sound
    | \x1a\x45\xdf\xa3 | RIFF....AVI | FLV\x01 | \x30\x26\xb2\x75  # Matroska, AVI, Flash, ASF
    | (....)?(\x47.{187}){4} | (....\x47.{187}){4} | (\x47.{203}){4}  # MPEG-TS
    | \x00\x00\x01[\xb0\xb3\xba] | \x00?\x00\x00\x01([\x09\x27\x47\x67]|[\x40\x46]\x01)  # MPEG-PS and raw streams
    | DHAV | DAHUA | IMKH | HXV[ST]  # recorders by Dahua, Hikvision and others
    | \x06\x0e\x2b\x34 | \.RMF | DKIF | YUV4MPEG2 | nut/multimedia | OggS.{24}(\x80theora|fishead)
    """,
    re.DOTALL | re.VERBOSE,
)
_ARCHIVE_SIGNATURE = re.compile(
    rb"PK[\x03\x07]|7z\xbc\xaf|Rar!|\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|EVF[\t2]|.{257}ustar", re.DOTALL
)
_NON_VIDEO_SIGNATURE = re.compile(
    rb"""
    \xff\xd8\xff | \x89PNG | GIF8 | BM.{4}\x00{4} | II\*\x00 | MM\x00\* | P[1-6]\s | ....ftyp | RIFF....(WEBP|WAVE)
    | ID3 | fLaC | OggS | \#!AMR | %PDF | SQLite\x20format | \x37\x7f\x06[\x82\x83] | \x93NUMPY
    | \xd0\xcf\x11\xe0 | \x7fELF | \xff\xfe | \xfe\xff  # Office files and Thumbs.db, programs, UTF-16 text
    """,
    re.DOTALL | re.VERBOSE,
)
_BINARY_BYTE_PATTERN = re.compile(rb"[\x00-\x08\x0e-\x19]")

_UNSUPPORTED_VIDEO_SUFFIXES = {
    ".mxf",
    ".ogv",
    ".rm",
    ".rmvb",
    ".dv",
    ".y4m",
    ".yuv",
    ".ivf",
    ".nut",
    ".wtv",
    ".mjpeg",
    ".mjpg",
    ".m4s",
}
_UNSUPPORTED_VIDEO_SUFFIXES |= {
    ".insv",
    ".360",
    ".r3d",
    ".braw",
    ".g64",
    ".g64x",
    ".sec",
    ".cva",
    ".ifv",
    ".ave",
    ".h266",
    ".vvc",
}
_DISK_IMAGE_SUFFIXES = {".iso", ".img", ".dmg", ".dd", ".e01", ".vhd", ".vhdx"}
_PROXY_SUFFIXES = {".lrv", ".lrf"}  # GoPro, Insta360 and DJI cameras write these low-resolution copies of their clips.
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}
_SIDECAR_SUFFIXES = {
    ".thm",
    ".srt",
    ".vtt",
    ".xml",
    ".xmp",
    ".json",
    ".jsonl",
    ".txt",
    ".csv",
    ".log",
    ".gpx",
    ".html",
    ".ini",
}
_SIDECAR_SUFFIXES |= {
    ".db",
    ".db-wal",
    ".db-shm",
    ".db-journal",
    ".docx",
    ".xlsx",
    ".pptx",
    ".odt",
    ".ods",
    ".kmz",
    ".npz",
}
_SIDECAR_SUFFIXES |= {".ifo", ".bup", ".cpi", ".mpl", ".bdm", ".moi", ".dll", ".mp3", ".aac", ".wma", ".onnx"}
_UNSUPPORTED_PHOTO_SUFFIXES = {
    ".dng",
    ".cr2",
    ".cr3",
    ".crw",
    ".nef",
    ".nrw",
    ".arw",
    ".sr2",
    ".srf",
    ".raf",
    ".orf",
    ".rw2",
    ".pef",
}
_UNSUPPORTED_PHOTO_SUFFIXES |= {".srw", ".x3f", ".3fr", ".iiq", ".rwl", ".gpr", ".jxl", ".jp2", ".j2k", ".jxr"}


def describe_skipped_footage(path: Path, clip_stems: set[str]) -> str | None:
    """Return a problem message if the skipped file at `path` could contain footage, and otherwise None.

    `clip_stems` has the lower-case stems of the clips in the same directory.
    """
    suffix = path.suffix.lower()
    try:
        if path.exists() and not path.is_file():  # Reading a named pipe would block forever.
            return None
        with path.open("rb") as file:
            header, file_size = file.read(_HEADER_BYTES), path.stat().st_size
    except OSError as error:
        return (
            None if suffix in _SIDECAR_SUFFIXES else f"not searched, and it may hold footage ({describe_error(error)})"
        )
    if suffix in _PROXY_SUFFIXES and any(
        _get_recording_key(path.stem.lower()) == _get_recording_key(stem) for stem in clip_stems
    ):
        return None
    if suffix in _UNSUPPORTED_VIDEO_SUFFIXES:
        return f"not searched: {suffix} video is not read; export it as MP4 or Matroska"
    if _VIDEO_SIGNATURE.match(header) and suffix != ".wma":  # WMA is audio in the same container as WMV.
        return "not searched: it looks like video, but its extension is not a clip's; name the file itself to try it"
    if suffix in _SIDECAR_SUFFIXES | _UNSUPPORTED_PHOTO_SUFFIXES or (
        suffix in _COMPRESSED_SUFFIXES and Path(path.stem).suffix.lower() in _SIDECAR_SUFFIXES
    ):
        return None
    if _ARCHIVE_SIGNATURE.match(header) or suffix in _DISK_IMAGE_SUFFIXES:
        return "not searched: an archive or disk image may hold footage; unpack it, or move it out of the folder"
    if file_size < _MIN_FOOTAGE_BYTES or _NON_VIDEO_SIGNATURE.match(header) or not _BINARY_BYTE_PATTERN.search(header):
        return None
    return "not searched: a file of an unknown kind may hold footage; export it as MP4, or move it out of the folder"


def describe_skipped_photo(path: Path, photo_stems: set[str]) -> str | None:
    """Return a problem message if `path` is a photo in an unsupported format that has no readable copy.

    `photo_stems` has the lower-case stems of the readable photos in the same directory.
    """
    if path.suffix.lower() not in _UNSUPPORTED_PHOTO_SUFFIXES or path.stem.lower() in photo_stems:
        return None
    return f"passed over: {path.suffix.lower()} photos are not read; export it as JPEG or PNG"


def _get_recording_key(stem: str) -> str:
    """Return the part of `stem` that a clip has in common with its proxy.

    Examples of such pairs are GX010123 and GL010123, and VID_..._00_007 and LRV_..._01_007.
    """
    return re.sub(r"^g[hxl](?=\w\w\d{4}$)|^(?:vid|lrv)(_\d+_\d+)_\d\d", r"\1", stem)
