"""`translate.py` as a whole process: start-up, and memory against the input's size. The argument is a toy model."""

import itertools
import os
import sys
from functools import partial

from benchmarks.common import T5, TASK, process, race, save
from engine.training import toy

SHORTEST_SCRIPT = f"""
from transformers import AutoModelForSeq2SeqLM as M, AutoTokenizer as T
t = T.from_pretrained("{T5}")
x = t("translate English to German: " + input(), return_tensors="pt")
print(t.decode(M.from_pretrained("{T5}").generate(**x, num_beams=4, max_length=300)[0], skip_special_tokens=True))
"""

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    programs = {
        "widebeam": ["translate.py", f"checkpoint={T5}", f"task={TASK}"],
        "transformers": ["-c", SHORTEST_SCRIPT],
    }
    one_line = race({name: partial(process, p, "The ferry was late.\n") for name, p in programs.items()}, 3)[0]
    lines = [f"{source}\n" for source, _ in toy.generate(seed=1)["train"]]
    memory = {
        count: process(
            ["translate.py", f"checkpoint={sys.argv[1]}"], "".join(itertools.islice(itertools.cycle(lines), count))
        )
        for count in (20_000, 200_000)
    }
    save("streaming", {"one_line_seconds": one_line, "memory_mb": memory})
