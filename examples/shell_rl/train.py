"""Learns from a job's stream until the job is closed. Kill it at any time, and run it again."""

import argparse
import statistics
from pathlib import Path

import policy

import dsec


def main(name: str, path: Path) -> None:
    checkpoint = policy.load(path)
    with dsec.Client() as client:
        for trajectory in client.job(name).trajectories(after=checkpoint["cursor"]):
            checkpoint["cursor"] = trajectory.cursor
            if trajectory.parent is None:
                continue  # it only set a task up
            group = checkpoint["pending"].setdefault(trajectory.parent, [])
            group.append({"reward": trajectory.reward, "turns": trajectory.records})
            if len(group) < policy.GROUP:
                continue
            # One that was lost has no reward. That is not the policy's doing, so it is left out.
            scored = [
                each for each in checkpoint["pending"].pop(trajectory.parent) if each["reward"] is not None
            ]
            if scored:
                policy.learn(checkpoint["logits"], scored)
                checkpoint["rewards"].append(reward := statistics.fmean(each["reward"] for each in scored))
                policy.save(path, checkpoint)
                print(
                    f"group {len(checkpoint['rewards']):3}  reward {reward:.2f}  {'#' * round(30 * reward)}",
                    flush=True,
                )
    print("best:", " | ".join(policy.ACTIONS[row.index(max(row))] for row in checkpoint["logits"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("checkpoint", type=Path)
    arguments = parser.parse_args()
    main(arguments.job, arguments.checkpoint)
