"""Run the manual's examples in this process."""

import os
import re
import shlex

from tests.pipeline.support import invoke_cli


def extract_examples(page):
    """Return the language and the code of each `sh` or `python` block in the Markdown file `page`."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run_commands(block):
    """Run a block of `terrafit` and `cd` commands. Return the last command's standard output."""
    stdout = ""
    for line in block.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "cd":
            os.chdir(*arguments)
            continue
        assert program == "terrafit"
        result = invoke_cli(*arguments)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        stdout = result.stdout
    return stdout
