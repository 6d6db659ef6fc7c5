"""Samples groups of rollouts with the newest policy, whether or not a trainer is alive.

The task: make the file `words` lower-case, sorted and free of comments, in three commands. Each command
rewrites the file, so one that ran twice would change the reward. This script may be killed and run again too.
"""

import argparse
import asyncio
import math
import random
from pathlib import Path

import policy

import dsec

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen"]


def make_task(number: int) -> str:
    chooser = random.Random(number)
    words = ["#note", *(chooser.choice([word.title(), word.upper()]) for word in chooser.sample(WORDS, 6))]
    return "".join(f"{word}\n" for word in chooser.sample(words, len(words)))


def grade(text: str) -> float:
    words = [word for word in text.lower().split() if "#" not in word]
    if not set(words) <= set(WORDS):
        return 0
    return (text.islower() + ("#" not in text) + (words == sorted(words))) / 3


async def roll_out(box: dsec.AsyncSandbox, logits: list[list[float]], chooser: random.Random) -> None:
    for row in logits:
        turn = await box.recall()  # what an earlier run of this script chose here
        if turn is None:
            chances = policy.softmax(row)
            [action] = chooser.choices(range(len(chances)), chances)
            turn = await box.record({"action": action, "logprob": math.log(chances[action])})
        await box.exec(f"{policy.ACTIONS[turn['action']]} < words > next && mv next words")
    await box.finish(reward=grade((await box.read_file("words")).decode()))


async def main(name: str, checkpoint: Path, groups: int) -> None:
    async with dsec.AsyncClient() as client:
        job = client.job(name)
        for number in range(groups):
            key, logits = f"task-{number}", policy.load(checkpoint)["logits"]
            async with job.create(
                "dsec/base", key=key, backend="container", workdir="/tmp", memory="64M"
            ) as task:
                await task.write_file("words", make_task(number))
                samples = await task.fork(policy.GROUP)
                await asyncio.gather(
                    *(roll_out(box, logits, random.Random(f"{key}/{n}")) for n, box in enumerate(samples))
                )
        await job.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--groups", type=int, default=40)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.job, arguments.checkpoint, arguments.groups))
