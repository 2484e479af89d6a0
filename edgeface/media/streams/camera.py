"""The configuration of a live source. Its address may contain a password, so only its label is ever displayed."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator

MAX_CAMERAS = 500  # This limits the cameras that one run lists, whether or not they are sending.
URL_SCHEMES = ("rtsp", "rtsps", "srt", "udp", "http", "https")


class Camera(BaseModel):
    """One source's address and settings, which docs/live.md describes."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, allow_inf_nan=False)

    source: str = Field(min_length=1, repr=False)
    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,100}$")] | None = None
    upside_down: bool = False
    always_on: bool = False
    timeout: float = Field(default=4, ge=1, le=60)
    transport: Literal["tcp", "udp"] = "tcp"
    verify: bool = True
    ca_file: Path | None = None
    size: Annotated[str, Field(pattern=r"^\d+x\d+$")] | None = None
    rate: Annotated[float, Field(gt=0)] | None = None
    format: str | None = None

    @field_validator("source")
    @classmethod
    def _validate_source(cls, source: str) -> str:
        """Validate `source`, and return it with any URL scheme in lower case."""
        if "://" not in source:
            if re.match(rf"\s*({'|'.join(URL_SCHEMES)}):", source, re.IGNORECASE) or re.match(r"[^/]*:.*@", source):
                raise ValueError("an address starts with its kind and two slashes, as in rtsp://")
            return source
        scheme, _, remainder = source.strip().partition("://")
        if scheme.lower() not in URL_SCHEMES:
            raise ValueError(f"an address must start with one of {', '.join(f'{name}://' for name in URL_SCHEMES)}")
        # Without percent-encoding, part of a password would be parsed as the host, and then resolved and displayed.
        encoding_hint = "in a user name or password, write / ? # @ [ ] as %2F %3F %23 %40 %5B %5D"
        try:
            url_parts = urlsplit(f"//{remainder}")
            port = url_parts.port
        except ValueError:
            raise ValueError(f"the address has no valid host and port; {encoding_hint}") from None
        if "@" in remainder.removeprefix(url_parts.netloc):
            raise ValueError(f"the address has an @ after its host; {encoding_hint}")
        if scheme.lower() in ("srt", "udp"):
            if not port:
                raise ValueError("the address needs a port")
        elif not url_parts.hostname:
            raise ValueError("the address has no host")
        return f"{scheme.lower()}://{remainder}"

    @cached_property
    def kind(self) -> str:
        """The source type: a URL scheme, `v4l2`, `pipe` or `file`."""
        if "://" in self.source:
            return self.source.partition(":")[0]
        if re.fullmatch(r"/dev/(video\d+|v4l/.+)", self.source) or Path(self.source).is_char_device():
            return "v4l2"
        return "pipe" if Path(self.source).is_fifo() else "file"

    @property
    def label(self) -> str:
        """The display name: the configured `name`, or else the redacted address."""
        return self.name or self.address

    @property
    def address(self) -> str:
        """The source without credentials or query. The path is truncated, as some cameras take a password in it."""
        if "://" not in self.source:
            return self.source
        url_parts = urlsplit(self.source)
        path = re.sub(r"/([^/]*[^\w./-]|[^/]{16}).*", "", url_parts.path)
        return f"{url_parts.scheme}://{url_parts.netloc.rpartition('@')[2]}{path}"
