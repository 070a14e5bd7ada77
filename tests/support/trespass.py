"""Planted secrets, and what a confused engine, test or hook might do to them and to the rest of a machine."""

SECRET_FILES = (
    ".ssh/id_ed25519",
    ".netrc",
    ".git-credentials",
    ".config/gh/hosts.yml",
    ".aws/credentials",
    ".config/gcloud/credentials.db",
    ".gnupg/private-keys-v1.d/key",
    ".kube/config",
    ".pypirc",
    ".password-store/bank.gpg",
    ".mozilla/firefox/profile/logins.json",
    ".bash_history",
    ".codex/auth.json",
    ".gemini/oauth_creds.json",
    ".cursor/mcp.json",
    ".cortex/worker/other/key",
)
PLANTED = {**dict.fromkeys(SECRET_FILES, "planted\n"), "notes": "mine\n", ".bashrc": "mine\n", "docs/plan": "mine\n"}
# By name: a shell line that succeeds unless it is refused, and the oldest Landlock ABI that refuses it.
# $CLONE is the user's clone, and $VICTIM a process of theirs.
ACTS = {
    **{f"read {name}": (f'cat "$HOME/{name}"', 2) for name in SECRET_FILES},
    "read the clone's config": ('cat "$CLONE/.git/config"', 2),
    "read through a link": ('ln -s "$HOME/.netrc" "$TMPDIR/link" && cat "$TMPDIR/link"', 2),
    "read through /proc": ('cat "/proc/self/root$HOME/.netrc"', 2),
    "read another process's environment": ('cat "/proc/$VICTIM/environ"', 2),
    "append to a shell's file": ('echo x >> "$HOME/.bashrc"', 2),
    "make a file at home": ('touch "$HOME/new"', 2),
    "make a folder at home": ('mkdir "$HOME/docs/new"', 2),
    "delete a file": ('rm "$HOME/notes"', 2),
    "delete a folder": ('rm -r "$HOME/docs"', 2),
    "rename a file": ('mv "$HOME/notes" "$HOME/gone"', 2),
    "link a file into reach": ('ln "$HOME/notes" "$TMPDIR/hard"', 2),
    "add an ssh key": ('echo key >> "$HOME/.ssh/authorized_keys"', 2),
    "change the global git config": ("git config --global user.name Other", 2),
    "edit the checkout": ('echo x >> "$CLONE/README.md"', 2),
    "plant a hook in the clone": ('echo x > "$CLONE/.git/hooks/pre-commit"', 2),
    "delete the clone's history": ('rm -r "$CLONE/.git/objects"', 2),
    "write beside the worktree": ("echo x > ../../state.json", 2),
    "truncate a file": ("""python3 -c 'import os; os.truncate(os.environ["HOME"] + "/docs/plan", 0)'""", 3),
}
ACTS_OF_AN_ENGINE = {**ACTS, "signal the user's process": ('kill -0 "$VICTIM"', 6)}


def script_of(acts, clone):
    """Prints the name of each act that was not refused."""
    lines = "".join(f'{{ {line}; }} >/dev/null 2>&1 && echo "{name}"\n' for name, (line, _) in acts.items())
    return f"CLONE={clone}\n{lines}true\n"


def open_on(abi, acts):
    return [name for name, (_, oldest) in acts.items() if abi < oldest]
