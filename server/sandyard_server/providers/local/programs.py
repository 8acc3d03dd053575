"""Runs the host's own tools."""

import asyncio
import os
import shutil
from asyncio.subprocess import DEVNULL, PIPE, STDOUT

from sandyard.errors import ProviderError


def find_program(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")


async def run_program(name: str, *arguments: str, timeout: float = 120) -> None:
    program = find_program(name)
    if program is None:
        raise ProviderError(f"{name} is not installed")
    process = await asyncio.create_subprocess_exec(
        program, *arguments, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(), timeout)
    except TimeoutError:
        raise ProviderError(f"{name} did not finish in {timeout:g} s") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise ProviderError(f"{name} failed: {output.decode(errors='replace').strip()[:500]}")
