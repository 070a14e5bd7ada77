"""No key leaves: not in what we write or send, and not in a commit."""

import json
import random
import re
import stat

import cortex_worker
import pytest
from support.scripts import EDIT
from support.world import until

SECRET = "t0ps3cret/value+42"
ENV = {"DEPLOY_TOKEN": SECRET, "DATABASE_URL": "postgres://app:db-passw0rd@db/app"}
TOKEN = "ghp_" + "a1B2" * 9


def test_nothing_that_is_written_or_sent_holds_a_secret(world, hub):
    github = world.github()
    world.fake_claude()
    (world.home / "leaks").write_text(f"{hub.key} {SECRET} db-passw0rd {TOKEN} https://me:url-passw0rd@host/x {world.home}/file\n")
    split = 'head -c 20 "$HOME/leaks"; sleep 0.1; tail -c +21 "$HOME/leaks"'
    (world.home / "engine.sh").write_text(f'touch a; {split}; ({split}) >&2; SAY=$(cat "$HOME/leaks")')
    worker = world.start(hub, env=ENV)
    task = hub.add(f"Use {SECRET}".replace("Use", "Use" + " " * 40), branch="feature", testCommand=f"{split}; exit 1",
                   context={"setupCommand": split})
    hub.wait(lambda: task.escalated)
    commands = "".join(world.cw(*command.split()).text for command in ("status a", "history", "logs", "tail"))
    files = [path for path in world.agent_dir().rglob("*") if path.is_file() and path.name != "start.json"]
    sent = json.dumps([hub.frames, github.requests()]) + world.git("log", "feature", cwd=world.origin)
    everything = sent + commands + worker.text + "".join(path.read_text() for path in files)
    assert "***" in task.error and "~/file" in task.error and str(world.home) not in sent
    for secret in (hub.key, hub.key[-12:], SECRET, "db-passw0rd", TOKEN, "url-passw0rd"):
        assert secret not in everything


def test_no_child_gets_the_hub_key(world, hub):
    world.fake_claude()
    line = 'env >> "$HOME/seen"'
    world.hook("pre-commit", line)
    world.start(hub, env={"ALIAS": hub.key, "HEADER": f"Bearer {hub.key}"})
    hub.wait_state(hub.add("Greet", f"{EDIT}\nSH {line}", testCommand=line, context={"setupCommand": line}), "review")
    world.task(f"{line}; touch a", env={"ALIAS": hub.key})
    seen = (world.home / "seen").read_text()
    assert seen.count("CORTEX_TASK_ID=") == 4 and hub.key not in seen


def test_the_relay_serves_only_the_running_tasks_token(world, hub, agent):
    world.use("curl")
    hub.mcp = world.engine("codex").url
    call = ("curl -s -o /dev/null -w '%{http_code} ' -d '{\"id\":1,\"method\":\"ping\"}' \"$url\" -H \"Authorization: Bearer $token\"")
    (world.home / "engine.sh").write_text(f"""url=$(grep -o 'http://[^"]*' {world.agent_dir()}/claude-mcp.json)
        for token in "$CORTEX_MCP_TOKEN" "$(cat "$HOME/old" 2>/dev/null)"; do {call}; done > codes
        echo "$CORTEX_MCP_TOKEN" > "$HOME/old" """)
    for _ in range(2):
        assert world.files(hub.wait_state(hub.add("Call"), "review").branch)["codes"] == "200 403 "


@pytest.mark.parametrize("engine, file", [
    ("echo $DEPLOY_TOKEN > config.txt", "config.txt"),
    ("printf '\\0\\1%s' $DEPLOY_TOKEN > blob.bin", "blob.bin"),
    ("echo db-passw0rd > own.txt; git add .; git commit -qm own", "own.txt"),
    ("echo $DEPLOY_TOKEN > wip.txt; exit 1", "wip.txt"),
    ("touch db-passw0rd", "a file name"),
])
def test_a_commit_with_a_secret_is_kept_aside_and_not_pushed(world, engine, file):
    result = world.task(engine, env=ENV, code=1)
    assert re.search(rf"{file} holds the value of D", result["error"] + (result["summary"] or ""))
    assert world.branches() == ["main"] and "/secret/" in world.kept_refs()[0]


def test_a_secret_that_a_hook_adds_is_caught(world):
    world.hook("pre-commit", "echo $DEPLOY_TOKEN > hooked.txt; git add hooked.txt")
    assert "hooked.txt holds" in world.task("touch a", env=ENV, code=1)["error"]


def test_so_is_one_from_a_copied_file(world):
    world.profile(copy=[".env"])
    (world.repo / ".env").write_text(f'PORT=3000\nexport STRIPE_SECRET="{SECRET}"\n')
    assert "example holds the value of STRIPE_SECRET" in world.task("cp .env example", code=1)["error"]


def test_no_later_attempt_builds_on_it(world, hub, agent):
    (world.home / "key").write_text(hub.key)
    task = hub.add("Greet", 'SH if [ "$CALL" = 1 ]; then cp "$HOME/key" leak; else touch clean; fi')
    hub.wait_state(task, "review")
    assert "leak holds the hub key" in task.outcomes[0]["result"]["error"]
    assert hub.key not in world.git("log", "--all", "-p", cwd=world.origin) and "holds a secret" in world.cw("ls").out


def test_a_secret_that_the_engine_committed_and_took_out_again_is_not_published(world):
    result = world.task("echo $DEPLOY_TOKEN > a; git add a; git commit -qm a; echo clean > a", env=ENV)
    assert SECRET not in world.git("log", "-p", result["branch"], cwd=world.origin)


def test_a_value_that_the_base_holds_is_exempt(world):
    world.commit({"compose.yml": "password: db-passw0rd\n"})
    assert world.task("cp compose.yml copy.yml", env=ENV)["status"] == "completed"


def test_ordinary_words_and_short_values_are_not_mangled(world):
    env = {"DB_PASSWORD": "postgres", "API_KEY": "abc123", "MAX_TOKENS": "100000000", "SSH_AUTH_SOCK": "/run/agent.1234",
           "GIT_AUTHOR_NAME": "Someone Else", "TOKEN_FILE": "secrets/token.txt"}
    text = ("postgres abc123 100000000 /run/agent.1234 Someone Else secrets/token.txt task-runner-configuration-file "
            "token = get_token() password: required Bearer authentication git@github.com:a/b.git")
    result = world.task(f"echo '{text}' | tee a", env=env)
    assert result["summary"].startswith(text) and world.files(result["branch"])["a"] == text + "\n"


def test_a_secret_is_masked_wherever_its_stream_is_cut(monkeypatch):
    monkeypatch.setattr(cortex_worker.SECRETS, "names", {"sécret-0123456789": "a test"})
    data, chance = "ab sécret-0123456789 cd\nsécret-\x1b[0m0123456789".encode(), random.Random(1)
    for _ in range(300):
        tail = cortex_worker.Tail()
        lines, cuts = cortex_worker.Lines(tail.add), sorted(chance.sample(range(1, len(data)), 4))
        for start, end in zip([0, *cuts], [*cuts, None]):
            lines(data[start:end])
        lines(b"")
        assert tail.text() == "ab *** cd\n***"


def test_control_sequences_reach_no_terminal(world):
    noise = r"\033[2J\033]0;title\007\033]52;c;eA==\033\\\302\233a\010\342\200\256"
    done = world.cw("run", "Ti\x1b[31mtle", "--exec", f"touch a; printf 'x{noise}y'", "--test", f"printf '{noise}'; false", code=1)
    said = done.text + world.cw("history").text + world.cw("tail").text
    assert "xay" in said and not re.search("[\x00-\x08\x0b-\x1f\x80-\x9f\u202e]", said)


def test_an_agents_files_are_private(world, hub, agent):
    hub.wait_state(hub.add("Greet", EDIT), "review")
    until(lambda: world.state()["outbox"] == [])
    paths = [world.agent_dir(), *world.agent_dir().glob("[!.]*"), *world.agent_dir().glob("tasks/*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
