"""Derives the synchronous client from the asynchronous one. With --check, fails if it is stale."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "clients/python/sandyard"
WRITTEN_TWICE = {"__init__.py", "primitives.py"}
REWRITES = [
    (r"\basync (def|with|for)\b", r"\1"),
    (r"\bawait ", ""),
    (r"\bAsyncGenerator\[(.+?), None\]", r"Generator[\1, None, None]"),
    (r"Async(?=[A-Z])", ""),
    (r"\b__a(enter|exit|iter|next)__\b", r"__\1__"),
    (r"\ba(closing|close|next|iter)\b", r"\1"),
    (r"\b(push|enter)_async_", r"\1_"),
    (r"\.push_callback\b", ".callback"),
    (r"\basynccontextmanager\b", "contextmanager"),
    (r"\bsandyard\._async\b", "sandyard._sync"),
]


def ruff(arguments: str, text: str, path: Path) -> str:
    command = [sys.executable, "-m", "ruff", *arguments.split(), "--quiet", "--stdin-filename", str(path)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def derive(source: Path, target: Path) -> str:
    text = source.read_text()
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    text = f"# Generated from ../_async/{source.name} by `make generate`. Do not edit.\n{text}"
    return ruff(
        "format",
        ruff("check --fix-only --unsafe-fixes --select I,F811,UP034,UP028,C416", text, target),
        target,
    )


def main() -> None:
    wanted = {
        target: derive(source, target)
        for source in sorted((PACKAGE / "_async").glob("*.py"))
        if source.name not in WRITTEN_TWICE
        for target in [PACKAGE / "_sync" / source.name]
    }
    present = {
        path: path.read_text() for path in PACKAGE.glob("_sync/*.py") if path.name not in WRITTEN_TWICE
    }
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if "--check" in sys.argv and stale:
        sys.exit(f"stale; run `make generate`: {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()
