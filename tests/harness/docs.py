"""The examples in the docs."""

import re

from harness.environments import REPOSITORY


def code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE
    )
