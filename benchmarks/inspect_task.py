"""Prints how many seconds an evaluation takes. Each sample gets a file, runs three commands, and is scored.

It runs in the frameworks' environment: inspect_task.py SANDBOX SAMPLES
"""

import sys
import time
from typing import Any

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

COMMANDS = ("ls", "cat number", "echo $(($(cat number) * 2)) >answer")


def model(messages: list[ChatMessage], *_: Any) -> ModelOutput:
    if (step := sum(message.role == "tool" for message in messages)) < len(COMMANDS):
        output = ModelOutput.for_tool_call("mock", "bash", {"command": COMMANDS[step]})
    else:
        output = ModelOutput.from_content("mock", "Done.")
    # Without this, the mock downloads a tokenizer.
    output.usage = ModelUsage(input_tokens=1, output_tokens=1, total_tokens=2)
    return output


@scorer(metrics=[accuracy()])
def answer() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=(await sandbox().read_file("answer")).strip() == target.text)

    return score


def main(kind: str, count: int) -> None:
    samples = [Sample("Double it.", target=str(2 * n), files={"number": f"{n}\n"}) for n in range(count)]
    task = Task(
        samples, solver=[use_tools(bash()), generate()], scorer=answer(), sandbox=(kind, "compose.yaml")
    )
    start = time.perf_counter()
    # Inspect would otherwise let Docker have fewer sandboxes at once.
    (log,) = eval(
        task, model=get_model("mockllm/model", custom_outputs=model), display="none", max_sandboxes=8
    )
    seconds = time.perf_counter() - start
    assert log.status == "success", log.error
    assert log.results and log.results.completed_samples == count
    assert log.results.scores[0].metrics["accuracy"].value == 1
    print(seconds)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
