"""A small dialogue task with the fault that MMI decoding mends.

Any question may be answered "I don't know". That is rarer than a real answer, but a real answer has many wordings, so
the bland one is the likeliest single reply.
"""

import itertools
import random

_BLAND, _BLAND_SHARE = "I don't know.", 0.3

_TOPICS = {
    "breakfast": ["porridge", "pancakes", "toast"], "soup": ["lentil", "tomato", "onion"],
    "sport": ["rowing", "tennis", "cycling"], "music": ["jazz", "opera", "reggae"],
    "city": ["Lisbon", "Kyoto", "Oslo"], "tree": ["oak", "birch", "willow"],
    "colour": ["green", "violet", "amber"], "game": ["chess", "bridge", "darts"],
    "fruit": ["mango", "plum", "cherry"], "pet": ["cats", "dogs", "rabbits"],
    "drink": ["tea", "cocoa", "lemonade"], "flower": ["tulips", "roses", "lilies"],
}  # fmt: skip
_OPENINGS = [
    "",
    "Hello! ",
    "Good morning. ",
    "One more thing. ",
    "Excuse me. ",
    "Quick question. ",
    "By the way. ",
    "So. ",
]
_QUESTIONS = ["Which {} do you like", "What {} would you choose", "Can you name a good {}", "Is there a {} you prefer"]
_WHEN = ["", " today", " in summer", " in winter", " at weekends", " these days", " on holiday", " after work"]
_ANSWERS = ["{}, every time.", "Probably {}.", "Nothing beats {}."]


def generate(seed: int = 0, held_out: int = 200, replies: int = 4) -> dict[str, list[tuple[str, str]]]:
    """Each training question comes with several replies. The held-out questions are new, and have real answers."""
    rng = random.Random(seed)
    questions = [
        (f"{opening}{question.format(topic)}{when}?", topic)
        for opening, question, topic, when in itertools.product(_OPENINGS, _QUESTIONS, _TOPICS, _WHEN)
    ]
    rng.shuffle(questions)

    def reply(topic: str, bland_share: float) -> str:
        text = _BLAND if rng.random() < bland_share else rng.choice(_ANSWERS).format(rng.choice(_TOPICS[topic]))
        return text[0].upper() + text[1:]

    held = [(question, reply(topic, 0)) for question, topic in questions[: 2 * held_out]]
    train = [(question, reply(topic, _BLAND_SHARE)) for question, topic in questions[2 * held_out :] * replies]
    return {"train": train, "val": held[:held_out], "test": held[held_out:]}
