"""A code interpreter: cells share their variables, and a failing one does not end the session.

Needs `sandyard serve`.
"""

import json
from collections.abc import Iterator

from sandyard import Client, Process

KERNEL = """
import contextlib, io, json, sys, traceback
variables = {}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(json.loads(line), variables)
        except Exception as error:
            print(*traceback.format_exception_only(error), end="")
    print(json.dumps(output.getvalue()), flush=True)
"""
CELLS = [
    "import csv; rows = list(csv.DictReader(open('sales.csv'))); print(len(rows), 'rows')",
    "print(rows[0]['profit'])",
    "total = sum(int(row['units']) for row in rows); print(total, file=open('total.txt', 'w', 1))",
]


def lines(process: Process) -> Iterator[bytes]:
    rest = b""
    for chunk in process:
        if chunk.stream == "stdout":
            *whole, rest = (rest + chunk.data).split(b"\n")
            yield from whole


with Client() as yard, yard.create() as box:
    box.write_file("sales.csv", "city,units\nOslo,12\nLima,30\n")
    with box.spawn(["python3", "-c", KERNEL], keep_stdin_open=True, timeout=300) as kernel:
        answers = lines(kernel)
        for cell in CELLS:
            kernel.write(json.dumps(cell) + "\n")
            print(f">>> {cell}\n{json.loads(next(answers))}", end="")
    print("total.txt holds", box.read_file("total.txt").decode(), end="")
