"""What sharing a search saves, on t5-small. Our side is timed as a whole process, report included. In seconds."""

import shutil

from benchmarks.common import T5, TASK, WORK, corpus, process, save, timed
from benchmarks.compare import PROMPT
from benchmarks.engines import MAX_LEN, CTranslate2, Spec, converted
from engine.checkpoints.hub import locate
from engine.io.files import read_lines
from engine.io.outputs import write_lines

WIDTHS, ALPHAS, LINES = (2, 4, 8), (0, 0.2, 0.4, 0.6, 0.8, 1), 100


def evaluate(*keys: str) -> float:
    shutil.rmtree(WORK / "sweep", ignore_errors=True)
    common = [f"checkpoint={T5}", f"task={TASK}", "beam.rule=ctranslate2", f"beam.max_len={MAX_LEN}"]
    files = [f"source={WORK / 'sweep.en'}", f"reference={WORK / 'sweep.de'}", f"output={WORK / 'sweep'}"]
    return timed(lambda: process(["evaluate.py", *keys, *common, *files]))[0]


if __name__ == "__main__":
    sources, references = corpus("news", LINES)
    write_lines(WORK / "sweep.en", sources)
    write_lines(WORK / "sweep.de", references)
    alphas = f"beam.alpha={','.join(map(str, ALPHAS))}"
    results = {
        "lines": LINES,
        "one cell": evaluate("beam.B=4", "beam.alpha=0.6"),
        "six alphas": evaluate("-m", "beam.B=4", alphas),
    }
    results["18 cells"] = evaluate("-m", f"beam.B={','.join(map(str, WIDTHS))}", alphas)

    converted(folder := str(locate(T5)))
    peer = CTranslate2(Spec("ctranslate2", folder, PROMPT, "float32", workers=2))
    batch = {
        B: min(25, 128 // B) for B in WIDTHS
    }  # the rows that suit it, in batches that its two workers share evenly
    results["18 cells in CTranslate2"], outputs = timed(
        lambda: [peer.translate(sources, B, a, batch[B]) for B in WIDTHS for a in ALPHAS]
    )
    ours = [line for cell in range(len(outputs)) for line in read_lines(WORK / "sweep" / str(cell) / "hypotheses.txt")]
    results["identical"] = sum(a == b.strip() for a, b in zip(ours, sum(outputs, []), strict=True)) / len(ours)  # noqa: RUF017
    save("sweeps", results)
