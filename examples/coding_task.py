"""Has a model fix a failing test, from a sandbox that reaches only that model and never sees its key.

Needs `sandyard serve`, and any server of chat completions over HTTPS:

    MODEL_KEY=... python examples/coding_task.py https://api.example.com/v1 MODEL
"""

import os
import sys
from urllib.parse import urlsplit

from sandyard import Client

FIX = """
import json, os, sys, urllib.request
url, model = sys.argv[1:]
code, test = open("greet.py").read(), open("test.py").read()
prompt = f"Fix this. Reply with only the code.\\n{code}\\nIt must pass:\\n{test}"
request = urllib.request.Request(
    f"{url}/chat/completions",
    json.dumps({"model": model, "messages": [{"role": "user", "content": prompt}]}).encode(),
    {"Authorization": f"Bearer {os.environ['MODEL_KEY']}", "Content-Type": "application/json"},
)
reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
with open("greet.py", "w") as file:
    file.writelines(line for line in reply.splitlines(True) if not line.startswith("```"))
"""

if len(sys.argv) != 3 or "MODEL_KEY" not in os.environ:
    sys.exit(__doc__)
url, model = sys.argv[1:]
host = urlsplit(url).netloc

with Client() as yard:
    # Bound to a host, the key stays in the server, which puts it into requests on their way out.
    yard.secrets.put("EXAMPLE_MODEL_KEY", os.environ["MODEL_KEY"], hosts=[host])
    try:
        with yard.create(allow=[host], secrets=[{"name": "EXAMPLE_MODEL_KEY", "env": "MODEL_KEY"}]) as box:
            box.write_file("greet.py", "def greet(name): return 'Bye, ' + name\n")
            box.write_file("test.py", "from greet import greet\nassert greet('Ada') == 'Hello, Ada'\n")
            print("the sandbox's key is", box.exec("printenv MODEL_KEY").stdout_text, end="")
            print("before, the test", box.exec("python3 -B test.py", timeout=60).message)
            if not (fixed := box.exec(["python3", "-c", FIX, url, model], timeout=300)).ok:
                sys.exit(fixed.stderr_text or fixed.message)
            print("after, the test", box.exec("python3 -B test.py", timeout=60).message)
    finally:
        yard.secrets.delete("EXAMPLE_MODEL_KEY")
