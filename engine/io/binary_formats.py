"""Rejecting the archives and other binary files that users pass where a text file is expected."""

import re

from engine.errors import WidebeamError

HEADER_SIZE = 512
"""The number of leading bytes that hold every signature below."""

_EXTRACT = "extract it, and name the text file that it holds"
_DECOMPRESS = "decompress it first, or compress it with gzip and end its name in .gz"
_SAVE_AS = "save it as CSV or plain text in UTF-8, and name that file"
_EXPORT = "export it as CSV or JSON Lines, and name that file"
_NEEDS_TEXT = "name a plain text file"

# Signature, description and remedy. The first match counts, and no signature is a plausible start of a sentence.
_FORMATS = [
    (
        rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|word/|ppt/|mimetype|Index/)",
        "a workbook or an office document",
        _SAVE_AS,
    ),
    (rb"\xd0\xcf\x11\xe0", "a workbook or an office document", _SAVE_AS),
    (rb"%PDF-\d\.\d", "a PDF document", _SAVE_AS),
    (rb"\{\\rtf1", "an RTF document", _SAVE_AS),
    (rb"PK(\x03\x04|\x05\x06)", "a ZIP archive", _EXTRACT),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _EXTRACT),
    (rb"Rar!\x1a\x07", "a RAR archive", _EXTRACT),
    (rb".{257}ustar(\x00|  \x00)", "a tar archive", _EXTRACT),
    (rb"\x1f\x8b\x08", "a gzip archive", "decompress it first, or end its name in .gz"),
    (rb"BZh\d1AY&SY", "a bzip2 archive", _DECOMPRESS),
    (rb"\xfd7zXZ\x00", "an xz archive", _DECOMPRESS),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", _DECOMPRESS),
    (rb"PAR1\x15", "a Parquet file", _EXPORT),
    (rb"ARROW1\x00|\xff{4}..\x00\x00", "an Arrow file", _EXPORT),
    (rb"SQLite format 3\x00", "an SQLite database", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _EXPORT),
    (rb"\x89PNG|\xff\xd8\xff", "an image", _NEEDS_TEXT),
    (rb"RIFF.{4}WAVE|fLaC[\x00\x80]|OggS\x00|ID3[\x02-\x04]|\x00.{3}ftyp", "an audio or video file", _NEEDS_TEXT),
]


def reject_binary_format(header: bytes, file_name: str) -> None:
    """Raise if `header`, the first bytes of a file, has the signature of a binary format."""
    for signature, description, remedy in _FORMATS:
        if re.match(signature, header, re.DOTALL):
            raise WidebeamError(f"{file_name} is {description}, not a text file: {remedy}")
