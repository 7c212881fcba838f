"""Byte-level checks that distinguish audio data from metadata, where FFmpeg does not report the difference."""

import os
import re
import struct
from typing import Any, BinaryIO

_TAG = re.compile(
    rb"ID3[\x02-\x04]\0.(?P<id3_size>[\0-\x7f]{4})"
    rb"|APETAGEX.{4}(?P<ape_size>.{4}).{7}(?P<ape_flags>.)"
    rb"|(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(?P<xing_size>.{4})"
    rb"|TAG|LYRICSBEGIN",
    re.DOTALL,
)
_MAX_MATCH_SIZE = 24
_ID3_HEADER_SIZE, _APE_HEADER_SIZE, _APE_HEADER_FLAG = 10, 32, 0x20
_CHUNK_HEADER = struct.Struct("<4sI")
_CHUNK_ID = re.compile(rb"(?!RIFF)[A-Za-z_][A-Za-z0-9 ]{3}")  # a second RIFF chunk is a concatenated WAV
_MAX_PADDING_SIZE = 1024


class TagScanner:
    """Wraps a file, and records where the bytes read from it have ID3, APE or Lyrics3 tags or Xing headers.

    It scans during reading because a pipe can't be read twice, and FFmpeg's packets omit some of the bytes.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.is_enabled = True
        self.xing_end = 0  # the offset at which the audio ends, according to the last Xing header
        self._file, self._offset, self._overlap = file, 0, b""
        self._tags: set[range] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset, self._overlap = self._file.seek(offset, whence), b""
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        if self.is_enabled:
            scanned = self._overlap + data
            for match in _TAG.finditer(scanned):
                self._add_tag(match, self._offset - len(self._overlap) + match.start())
            self._overlap = scanned[-_MAX_MATCH_SIZE:]
        self._offset += len(data)
        return data

    def overlaps_tag(self, offsets: range) -> bool:
        return any(tag.start < offsets.stop and offsets.start < tag.stop for tag in self._tags)

    def _add_tag(self, match: re.Match[bytes], start: int) -> None:
        end = start + len(match[0])
        if match["id3_size"]:  # 7 bits in each byte
            size = sum(byte << 7 * index for index, byte in enumerate(reversed(match["id3_size"])))
            end = start + _ID3_HEADER_SIZE + size
        elif match["ape_size"]:  # the size of the items and the footer
            size, end = int.from_bytes(match["ape_size"], "little"), start + _APE_HEADER_SIZE
            start, end = (start, end + size) if match["ape_flags"][0] & _APE_HEADER_FLAG else (end - size, end)
        elif match["xing_size"]:
            self.xing_end = max(self.xing_end, start + int.from_bytes(match["xing_size"], "big"))
        self._tags.add(range(start, end))


def has_complete_last_page(file: BinaryIO) -> bool:
    """Ogg stores no duration, but each page stores its size: in 27 bytes of header, and then a segment table."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - (1 << 16)))
    page = b"".join(file.read().rpartition(b"OggS")[1:])
    return len(page) >= 27 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])


def find_wav_data_end(file: BinaryIO) -> int | None:
    """Return the offset at which a WAV's data chunk ends according to its header, or None if it has no such chunk."""
    file.seek(12)
    while len(header := file.read(_CHUNK_HEADER.size)) == _CHUNK_HEADER.size:
        chunk_id, size = _CHUNK_HEADER.unpack(header)
        if chunk_id == b"data":
            return file.tell() + size
        file.seek(size + size % 2, os.SEEK_CUR)
    return None


def has_samples_at(file: BinaryIO, offset: int) -> bool:
    """Whether the bytes after a data chunk that ends at `offset` are neither a chunk, a tag nor short padding."""
    remaining_size = file.seek(0, os.SEEK_END) - offset
    if remaining_size <= _MAX_PADDING_SIZE:
        return False
    file.seek(offset)
    header = file.read(_MAX_PADDING_SIZE).lstrip(b"\0")  # a chunk may be aligned with zeros
    if _TAG.match(header):
        return False
    # RIFF has a little-endian size after the chunk's id, and AIFF a big-endian one. CAF's and Wave64's are wider.
    sizes = (int.from_bytes(header[4:8], "little"), int.from_bytes(header[4:8], "big"))
    is_wave64_guid = header[6:8] == b"\xd3\x11"
    return not (_CHUNK_ID.match(header) and (min(sizes) <= remaining_size or is_wave64_guid))
