"""Every `python` and `sh` block of the docs runs. Blocks marked `console` need a GPU, a corpus or minutes."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support.helpers import ROOT, hub_translator

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# The shell reads each line as a user's would. Its `python` only notes what it is given, and the command is then run in
# this process, which spares importing torch every time.
PYTHON = """python() { printf '%s\\0' "$@" > .arguments; cat > .stdin; }\n"""


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_line(line, cli, folder):
    subprocess.run(["bash", "-eo", "pipefail", "-c", PYTHON + line], stdin=subprocess.DEVNULL, check=True)
    if not (noted := folder / ".arguments").exists():
        return
    script, *arguments = noted.read_text(encoding="utf-8").split("\0")[:-1]
    noted.unlink()
    assert (ROOT / script).is_file()
    before = os.dup(0)
    with (folder / ".stdin").open() as stdin:
        os.dup2(stdin.fileno(), 0)
    try:
        done = cli(script.removesuffix(".py"), *arguments, *["train.epochs=0.05"] * (script == "train.py"))
    finally:
        os.dup2(before, 0)
        os.close(before)
    assert done.code == 0, line + done.err
    assert done.out.strip() or "| python" not in line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, toy, cli, tmp_path):
    if any("t5-small" in code for _, code in blocks(page)):
        hub_translator("google-t5/t5-small", source_prefix="")
    shutil.copytree(toy, tmp_path / "runs/toy")
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            for line in code.splitlines():
                run_line(line, cli, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", re.sub("`[^`\n]*`", "", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
