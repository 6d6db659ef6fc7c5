"""For the harnesses' Python: `SAMPLES ROUNDS` prints the median seconds of one eval on `dsec` and on `local`."""

import functools
import sys
from typing import Any

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

from scripts.bench import median_times


def _model(messages: list[Any], *_settings: object) -> ModelOutput:
    if (last := messages[-1]).role == "user":
        output = ModelOutput.for_tool_call("mockllm/model", "bash", {"command": last.text})
    else:
        output = ModelOutput.from_content("mockllm/model", last.text)
    output.usage = ModelUsage()  # or the tokens are counted, with a tokenizer that is downloaded
    return output


def _evaluate(sandbox: str, count: int) -> None:
    command = "python3 -c 'print(int(open(\"number\").read()) * 7)'"
    samples = [Sample(command, target=str(7 * n), files={"number": str(n)}) for n in range(count)]
    task = Task(samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox=sandbox)
    (log,) = eval(task, get_model("mockllm/model", custom_outputs=_model), display="none")
    assert log.results.scores[0].metrics["accuracy"].value == 1, log.error


if __name__ == "__main__":
    count, rounds = map(int, sys.argv[1:])
    sandboxes = "dsec", "local"
    for sandbox in sandboxes:
        _evaluate(sandbox, 2)
    print(*median_times(*(functools.partial(_evaluate, each, count) for each in sandboxes), rounds=rounds))
