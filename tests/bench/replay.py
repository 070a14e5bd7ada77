"""How often the rule for weakened tests flags a real project's commits: python -m bench.replay CLONE..."""

import sys
from pathlib import Path

import cortex_worker as cw

COMMITS = 200

for clone in sys.argv[1:]:
    git = cw.Git(Path(clone))
    pairs = [line.split()[:2] for line in git.lines("rev-list", "--first-parent", "--parents", f"-{COMMITS}", "HEAD")]
    flagged = {pair[0]: found for pair in pairs if len(pair) == 2 and (found := cw.weakening_between(git, *pair[::-1]))}
    print(f"{clone}: {len(flagged)} of {len(pairs)}")
    for commit, found in flagged.items():
        print(f"  {commit[:10]} {'; '.join(found):.200}")
