"""Sets a task up once, then grades each candidate in a fork of its own, all at the same time.

Needs `sandyard serve`.
"""

import asyncio

from sandyard import AsyncClient, AsyncSandbox

TEST = """
import json
from solution import middle
for numbers, expected in json.load(open("cases.json")):
    assert middle(numbers) == expected
"""
CANDIDATES = {
    "sorts": "def middle(numbers): return sorted(numbers)[len(numbers) // 2]",
    "guesses": "def middle(numbers): return numbers[len(numbers) // 2]",
    "vandal": "import os; os.remove('cases.json')",
}


async def grade(fork: AsyncSandbox, code: str) -> str:
    async with fork:
        await fork.write_file("solution.py", code)
        result = await fork.exec(["python3", "test.py"], timeout=60)
    return "passed" if result.ok else f"failed ({result.message})"


async def main() -> None:
    async with AsyncClient() as yard, await yard.create() as base:
        await base.write_file("test.py", TEST)
        await base.write_file("cases.json", "[[[1, 2, 3], 2], [[9, 1, 5], 5]]")
        forks = await base.fork(len(CANDIDATES))
        grades = await asyncio.gather(*map(grade, forks, CANDIDATES.values()))
        for name, outcome in zip(CANDIDATES, grades, strict=True):
            print(f"{name}: {outcome}")
        print("the original still has", *(entry.name for entry in await base.list_dir()))


asyncio.run(main())
