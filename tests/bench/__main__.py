"""Prints each group's measurements as a Markdown table."""

import os
import platform
import subprocess
import sys

from bench import goals, paired, soak, survey

GROUPS = {
    "goals": goals.rows,
    "paired": paired.rows,
    "sandbox": paired.sandbox_rows,
    "tasks": survey.tasks,
    "installs": survey.installs,
    "commands": survey.commands,
    "linux": survey.linux,
    "soak": soak.rows,
}

git = subprocess.check_output(["git", "--version"], text=True).strip()
print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}, {git}")
for name in sys.argv[1:] or GROUPS:
    print(f"\n## {name}\n")
    for number, row in enumerate(GROUPS[name]()):
        print(f"| {' | '.join(row)} |" + ("" if number else "\n" + "|-" * len(row) + "|"), flush=True)
