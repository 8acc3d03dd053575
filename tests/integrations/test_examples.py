"""The scripts in examples/, run as a reader would."""

import json
import subprocess
import sys

from harness import REPOSITORY


def run_example(server, name, *arguments, **variables):
    command = [sys.executable, REPOSITORY / "examples" / name, *arguments]
    done = subprocess.run(command, env=server.env | variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert server.client().list() == []
    return done.stdout


def test_the_code_interpreter_keeps_its_variables_past_an_error(online_server):
    output = run_example(online_server, "code_interpreter.py")
    assert "\n2 rows\n" in output
    assert "\nKeyError: 'profit'\n" in output
    assert output.endswith("total.txt holds 42\n")


def test_forks_are_graded_apart(online_server):
    assert run_example(online_server, "forked_evaluation.py").splitlines() == [
        "sorts: passed",
        "guesses: failed (exited with code 1)",
        "vandal: failed (exited with code 1)",
        "the original still has cases.json test.py",
    ]


def test_the_coding_task_uses_a_key_that_it_never_sees(online_server, site):
    model, key = site("model.test"), "the-real-model-key"
    answer = {
        "choices": [{"message": {"content": "```python\ndef greet(name): return 'Hello, ' + name\n```"}}]
    }
    model.files["/v1/chat/completions"] = json.dumps(answer).encode()
    output = run_example(online_server, "coding_task.py", f"{model.url}/v1", "any", MODEL_KEY=key)
    assert output.splitlines()[1:] == [
        "before, the test exited with code 1",
        "after, the test exited with code 0",
    ]
    assert key not in output
    assert "*" not in output
    assert [headers["Authorization"] for _, headers in model.requests] == [f"Bearer {key}"]
