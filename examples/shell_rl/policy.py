"""The policy: for each turn, a softmax over a few shell commands. It learns by GRPO's rule."""

import json
import math
import os
import statistics
from pathlib import Path

ACTIONS = ["tr A-Z a-z", "grep -v '#'", "sort -f", "tac", "rev"]
TURNS = 3
GROUP = 6

_RATE = 2.0
_CLIP = 2.0
_DECAY = 0.05
"""Pulls toward an even choice, so that the policy keeps trying other commands."""


def load(path: Path) -> dict:
    """The checkpoint. It holds the stream's cursor beside the weights, so the two cannot disagree."""
    if path.exists():
        return json.loads(path.read_text())
    return {
        "logits": [[0.0] * len(ACTIONS) for _ in range(TURNS)],
        "cursor": None,
        "pending": {},
        "rewards": [],
    }


def save(path: Path, checkpoint: dict) -> None:
    path.with_suffix(".new").write_text(json.dumps(checkpoint))
    os.replace(path.with_suffix(".new"), path)


def softmax(logits: list[float]) -> list[float]:
    weights = [math.exp(logit - max(logits)) for logit in logits]
    return [weight / sum(weights) for weight in weights]


def learn(logits: list[list[float]], group: list[dict]) -> None:
    """Moves toward the samples that beat their group. They may come from an older policy, and are weighted so."""
    rewards = [sample["reward"] for sample in group]
    mean, spread = statistics.fmean(rewards), statistics.pstdev(rewards) or 1
    for turn, row in enumerate(logits):
        chances = softmax(row)
        row[:] = [logit * (1 - _DECAY) for logit in row]
        for sample in group:
            action, logprob = sample["turns"][turn]["action"], sample["turns"][turn]["logprob"]
            weight = min(chances[action] / math.exp(logprob), _CLIP) * (sample["reward"] - mean) / spread
            for other, chance in enumerate(chances):
                row[other] += _RATE * weight * ((other == action) - chance) / len(group)
