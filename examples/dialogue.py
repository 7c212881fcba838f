"""Maximum mutual information against "I don't know". It trains three small models under a folder, in about a minute."""

import sys
from dataclasses import replace
from pathlib import Path

from engine import Translator
from engine.cli.train import recipe_for
from engine.training import dialogue
from engine.training.run import train
from engine.training.trainer import Hardware


def distinct(replies: list[str], n: int) -> float:
    """Different n-grams per word generated (Li et al. 2016)."""
    words = [reply.split() for reply in replies]
    return len({tuple(w[i : i + n]) for w in words for i in range(len(w) - n + 1)}) / sum(map(len, words))


def main(folder: Path) -> None:
    recipe = recipe_for("data=dialogue")
    for role in ("forward", "lm", "reverse"):
        data = replace(recipe.data, role=role, vocabulary=None if role == "forward" else str(folder / "forward"))
        if not (folder / role / "config.json").exists():
            was_begun = (folder / role / "training.json").exists()
            train(replace(recipe, data=data), folder / role, resume=was_begun, hardware=Hardware())

    translator = Translator.load(folder / "forward", anti_lm=folder / "lm", reverse=folder / "reverse")
    questions = [question for question, _ in dialogue.generate()["test"]]
    print(f"{'':14} bland  distinct-1  distinct-2  {questions[0]}")
    for name, anti_lm, reverse in (("beam", 0, 0), ("anti-LM", 0.5, 0), ("bidirectional", 0, 0.6)):
        results = translator.translate(questions, B=8, alpha=0, anti_lm_weight=anti_lm, reverse_weight=reverse)
        replies = [result.text for result in results]
        bland = replies.count("I don't know.") / len(replies)
        print(f"{name:14} {bland:5.0%}  {distinct(replies, 1):10.3f}  {distinct(replies, 2):10.3f}  {replies[0]}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/dialogue"))
