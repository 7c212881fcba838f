"""An archive or another binary file, passed where text is expected, is rejected with its format."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import pytest

from engine import WidebeamError
from engine.io.files import read_lines
from tests.support.helpers import run

TABLE = "en\tde\nThe ferry was late.\tDie Fähre war spät.\n".encode()


def create_zip(member_name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo(member_name), TABLE)
    return content.getvalue()


def create_tar():
    content, member = io.BytesIO(), tarfile.TarInfo("pairs.tsv")
    member.size = len(TABLE)
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.addfile(member, io.BytesIO(TABLE))
    return content.getvalue()


FILES = {
    "pairs.zip": (create_zip("pairs.tsv"), "a ZIP archive"),
    "renamed.tsv": (create_zip("pairs.tsv"), "a ZIP archive"),
    "pairs.xlsx": (create_zip("[Content_Types].xml"), "a workbook"),
    "workbook.csv": (create_zip("docProps/app.xml"), "a workbook"),
    "pairs.ods": (create_zip("mimetype"), "a workbook"),
    "pairs.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(16), "a workbook"),
    "pairs.tar": (create_tar(), "a tar archive"),
    "pairs.tar.gz": (gzip.compress(create_tar()), "a tar archive"),
    "pairs.tgz": (gzip.compress(create_tar()), "a gzip archive"),
    "pairs.tsv.bz2": (bz2.compress(TABLE), "a bzip2 archive"),
    "pairs.tsv.xz": (lzma.compress(TABLE), "an xz archive"),
    "pairs.7z": (b"7z\xbc\xaf\x27\x1c\x00\x04", "a 7z archive"),
    "pairs.parquet": (b"PAR1\x15\x04\x15\x80\x01", "a Parquet file"),
    "pairs.pkl": (pickle.dumps([TABLE]), "a Python pickle"),
    "pairs.pdf": (b"%PDF-1.4\n1 0 obj\n", "a PDF document"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("file_name", FILES)
def test_error_names_the_binary_format(tmp_path, file_name, encoding):
    content, description = FILES[file_name]
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(WidebeamError, match=f"{file_name} is {description}"):
        read_lines(tmp_path / file_name, encoding)


@pytest.mark.parametrize("line", ["PK is a party", "BZh", "PAR1 binds thrombin", "RIFF after riff", "ID3 tags"])
def test_text_that_resembles_a_signature_is_read(tmp_path, line):
    (tmp_path / "lines.zip").write_text(line)
    assert read_lines(tmp_path / "lines.zip") == [line]


@pytest.mark.parametrize(
    "command_line",
    [
        "train data.file=pairs.zip",
        "evaluate checkpoint={toy} data.file=pairs.zip",
        "evaluate checkpoint={toy} source=pairs.zip reference=pairs.zip",
        "translate checkpoint={toy} input=pairs.zip",
        "translate checkpoint={toy} glossary=pairs.zip",
        "translate checkpoint={toy} allowed=pairs.zip",
        "translate checkpoint={toy} hotwords=pairs.zip",
    ],
)
def test_every_file_option_rejects_an_archive(cli, toy, tmp_path, command_line):
    (tmp_path / "pairs.zip").write_bytes(create_zip("pairs.tsv"))
    result = cli(*command_line.format(toy=toy).split())
    assert result.code == 1
    assert "pairs.zip is a ZIP archive" in result.err


def test_standard_input_rejects_an_archive(toy, tmp_path):
    result = run("translate", f"checkpoint={toy}", cwd=tmp_path, text="PK\x03\x04\x14\0\0\0", check=False)
    assert "standard input is a ZIP archive" in result.stderr
