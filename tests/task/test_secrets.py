"""No key leaves: not in what we write or send, and not in a commit."""

import json
import random
import re
import shlex
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cortex_worker
from support.hub import KEY
from support.scripts import BLOCK, EDIT, began
from support.world import until, write_files

SECRET = "t0ps3cret/value+42"
ENV = {"DEPLOY_TOKEN": SECRET, "DATABASE_URL": "postgres://app:db-passw0rd@db/app"}
TOKEN = "ghp_" + "a1B2" * 9


def test_nothing_that_is_written_or_sent_holds_a_secret(world, hub):
    github = world.github()
    world.fake_claude()
    (world.box / "leaks").write_text(
        f"{hub.key} {SECRET} db-passw0rd {TOKEN} https://me:url-passw0rd@host/x {world.home}/file\n"
    )
    split = 'head -c 20 "$BOX/leaks"; sleep 0.1; tail -c +21 "$BOX/leaks"'
    (world.box / "engine.sh").write_text(f'touch a; {split}; ({split}) >&2; SAY=$(cat "$BOX/leaks")')
    worker = world.start(hub, env=ENV)
    task = hub.add(
        f"Use {SECRET}".replace("Use", "Use" + " " * 40),
        branch="feature",
        testCommand=f"{split}; exit 1",
        context={"setupCommand": split},
    )
    hub.wait(lambda: task.escalated)
    commands = "".join(world.cw(*command.split()).text for command in ("status a", "history", "logs", "tail"))
    files = [path for path in world.agent_dir().rglob("*") if path.is_file() and path.name != "start.json"]
    sent = json.dumps([hub.frames, github.requests()]) + world.git("log", "feature", cwd=world.origin)
    everything = sent + commands + worker.text + "".join(path.read_text(errors="replace") for path in files)
    assert "***" in task.error
    assert "~/file" in task.error
    assert str(world.home) not in sent
    for secret in (hub.key, hub.key[-12:], SECRET, "db-passw0rd", TOKEN, "url-passw0rd"):
        assert secret not in everything


def test_no_child_gets_the_hub_key(world, hub):
    world.fake_claude()
    line = 'env >> "$BOX/seen"'
    world.hook("pre-commit", line)
    world.start(hub, env={"ALIAS": hub.key, "HEADER": f"Bearer {hub.key}"})
    hub.wait_state(hub.add("Greet", f"{EDIT}\nSH {line}", testCommand=line, context={"setupCommand": line}), "review")
    world.task(f"{line}; touch a", env={"ALIAS": hub.key})
    seen = (world.box / "seen").read_text()
    assert seen.count("CORTEX_TASK_ID=") == 7
    assert hub.key not in seen


def test_the_relay_serves_only_the_running_tasks_token(world, hub, agent):
    world.use("curl")
    hub.mcp = world.engine("codex").url
    call = 'curl -s -o /dev/null -w \'%{http_code} \' -d \'{"id":1,"method":"ping"}\' "$url" -H "Authorization: Bearer $token"'
    (world.box / "engine.sh").write_text(f"""url=$(grep -o 'http://[^"]*' "$TMPDIR/claude-mcp.json")
        for token in "$CORTEX_MCP_TOKEN" "$(cat "$BOX/old" 2>/dev/null)"; do {call}; done > codes; curl -s -o /dev/null -w '%{{http_code}} ' "$url" >> codes
        echo "$CORTEX_MCP_TOKEN" > "$BOX/old" """)
    for _ in range(2):
        assert world.files(hub.wait_state(hub.add("Call"), "review").branch)["codes"] == "200 403 403 "


@pytest.mark.parametrize(
    "engine, file",
    [
        ("echo $DEPLOY_TOKEN > config.txt", "config.txt"),
        ("printf '\\0\\1%s' $DEPLOY_TOKEN > blob.bin", "blob.bin"),
        ("echo db-passw0rd > own.txt; git add .; git commit -qm own", "own.txt"),
        ("echo $DEPLOY_TOKEN > wip.txt; exit 1", "wip.txt"),
        ("touch db-passw0rd", "a file name"),
    ],
)
def test_a_commit_with_a_secret_is_kept_aside_and_not_pushed(world, engine, file):
    result = world.task(engine, env=ENV, code=1)
    assert re.search(rf"{file} holds the value of D", result["error"] + (result["summary"] or ""))
    assert world.branches() == ["main"]
    assert "/secret/" in world.kept_refs()[0]


def test_a_secret_that_a_hook_adds_is_caught(world):
    world.hook("pre-commit", "echo $DEPLOY_TOKEN > hooked.txt; git add hooked.txt")
    assert "hooked.txt holds" in world.task("touch a", env=ENV, code=1)["error"]


def test_a_secret_from_a_copied_file_is_caught(world):
    world.profile(copy=[".env"])
    (world.repo / ".env").write_text(f'PORT=3000\nexport STRIPE_SECRET="{SECRET}"\n')
    assert "example holds a secret of .env" in world.task("cp .env example", code=1)["error"]


def test_no_later_attempt_builds_on_it(world, hub, agent):
    (world.box / "key").write_text(hub.key)
    task = hub.add("Greet", 'SH if [ "$CALL" = 1 ]; then cp "$BOX/key" leak; else touch clean; fi')
    hub.wait_state(task, "review")
    assert "leak holds the hub key" in task.outcomes[0]["result"]["error"]
    assert hub.key not in world.git("log", "--all", "-p", cwd=world.origin)
    assert "holds a secret" in world.cw("ls").out


def test_a_secret_that_the_engine_committed_and_took_out_again_is_not_published(world):
    result = world.task("echo $DEPLOY_TOKEN > a; git add a; git commit -qm a; echo clean > a", env=ENV)
    assert SECRET not in world.git("log", "-p", result["branch"], cwd=world.origin)


def test_a_value_that_the_base_holds_is_exempt(world):
    world.commit({"compose.yml": "password: db-passw0rd\n"})
    assert world.task("cp compose.yml copy.yml", env=ENV)["status"] == "completed"


def test_ordinary_words_and_short_values_are_not_mangled(world):
    env = {
        "DB_PASSWORD": "postgres",
        "API_KEY": "abc123",
        "MAX_TOKENS": "100000000",
        "SSH_AUTH_SOCK": "/run/agent.1234",
        "GIT_AUTHOR_NAME": "Someone Else",
        "TOKEN_FILE": "secrets/token.txt",
    }
    text = (
        "postgres abc123 100000000 /run/agent.1234 Someone Else secrets/token.txt task-runner-configuration-file "
        "token = get_token() password: required Bearer authentication git@github.com:a/b.git"
    )
    result = world.task(f"echo '{text}' | tee a", env=env)
    assert result["summary"].startswith(text)
    assert world.files(result["branch"])["a"] == text + "\n"


def test_a_secret_is_masked_wherever_its_stream_is_cut(monkeypatch):
    monkeypatch.setattr(cortex_worker, "SECRETS", cortex_worker.Secrets())
    cortex_worker.SECRETS.add("sécret-0123456789", "a test")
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
    done = world.cw(
        "run", "Ti\x1b[31mtle", "--exec", f"touch a; printf 'x{noise}y'", "--test", f"printf '{noise}'; false", code=1
    )
    said = done.text + world.cw("history").text + world.cw("tail").text
    assert "xay" in said
    assert not re.search("[\x00-\x08\x0b-\x1f\x80-\x9f\u202e]", said)


def test_an_agents_files_are_private(world, hub, agent):
    hub.wait_state(hub.add("Greet", EDIT), "review")
    until(lambda: world.state()["outbox"] == [])
    paths = [world.agent_dir(), *world.agent_dir().glob("[!.]*"), *world.agent_dir().glob("tasks/*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


OTHER = "made-up-Zq81xw7Lm"
BODY = "TWFkZVVwS2V5Qm9keU5vdFJlYWw" * 2


def copied(world, name, text):
    world.commit({".gitignore": f"{name}\n"})
    world.profile(copy=[name])
    write_files(world.repo, {name: text})


def on_origin(world):
    return json.dumps([world.files(branch) for branch in world.branches()])


def test_recovery_does_not_push_a_secret_of_a_copied_file(world):
    copied(world, ".env", f"DB_PASSWORD={OTHER}\n")
    crashed = world.spawn("run", "Leak", "--exec", f"cp .env settings.txt; {BLOCK[3:]}")
    began(world)
    crashed.kill()
    world.task("touch other")
    assert "/secret/" in world.kept_refs()[0]
    assert OTHER not in on_origin(world)


@pytest.mark.parametrize(
    "text",
    [
        f"production:\n  password: {OTHER}\ntest:\n  password: postgres\n",
        f'{{"user": "app", "password": "{OTHER}"}}\n',
        f'SIGNING_KEY="-----BEGIN PRIVATE KEY-----\n{OTHER}{BODY}\n-----END PRIVATE KEY-----"\n',
    ],
    ids=["name twice", "one-line json", "several lines"],
)
def test_every_secret_of_a_copied_file_is_learned(world, text):
    copied(world, "local.conf", text)
    assert "example.conf holds" in world.task("cp local.conf example.conf", code=1)["error"]
    assert OTHER not in on_origin(world)


@pytest.mark.parametrize(
    "name, text, written",
    [
        (".npmrc", "//registry.example.test/:_authToken=${NPM_TOKEN}\n", "token: ${NPM_TOKEN}"),
        (".env", "DATABASE_URL=postgres://app:${DB_PASSWORD}@db/app\n", "POSTGRES_PASSWORD: ${DB_PASSWORD}"),
        ("local.py", 'SECRET_KEY = os.environ.get("SECRET_KEY")\n', 'port = os.environ.get("PORT")'),
    ],
)
def test_a_reference_in_a_copied_file_is_no_secret(world, name, text, written):
    copied(world, name, text)
    world.task(f"echo {shlex.quote(written)} > new.txt")


@pytest.mark.parametrize(
    "name, value, written",
    [
        ("AUTH_ISSUER", "https://accounts.google.com", None),
        ("TOKEN_ENDPOINT", "https://oauth2.googleapis.com/token", None),
        ("SSH_KEY", "~/.ssh/id_ed25519", None),
        ("GOOGLE_APPLICATION_CREDENTIALS", "service-account.json", None),
        ("AUTH_CALLBACK", "/api/auth/callback", None),
        ("CACHE_KEY_PREFIX", "acme_app", None),
        ("GOOGLE_CREDENTIALS", '{\n  "type": "service_account",\n  "x": 1\n}', '"type": "service_account",'),
    ],
)
def test_an_ordinary_value_under_a_secret_looking_name_blocks_no_commit(world, name, value, written):
    world.task(f"echo {shlex.quote(written or value)} > new.txt", env={name: value})


@pytest.mark.parametrize(
    "name, value",
    [
        ("VAULT_SECRET_ID", OTHER),
        ("AUTH_HEADER", f"Bearer {OTHER}"),
        ("SSHPASS", OTHER),
        ("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=acme;AccountKey={OTHER}"),
        ("MIRROR_URL", f"https://{OTHER}@git.example.test/acme/app.git"),
    ],
)
def test_well_known_secret_variables_are_not_pushed(world, name, value):
    assert "env.txt holds the value of" in world.task("env > env.txt", env={name: value}, code=1)["error"]
    assert OTHER not in on_origin(world)


def test_a_private_key_that_is_printed_line_by_line_is_masked(world, hub):
    world.tune(PROGRESS_EVERY_S=0.1, TICK_S=0.05)
    lines = ["-----BEGIN PRIVATE KEY-----", BODY, "-----END PRIVATE KEY-----"]
    events = [json.dumps({"type": "message", "role": "assistant", "content": f"{line}\n"}) for line in lines]
    world.script("gemini", "touch new; " + "; sleep 0.2; ".join(f"printf '%s\\n' '{event}'" for event in events))
    world.start(hub)
    task = hub.wait_state(hub.add("Show", route={"executor": "gemini"}), "review")
    log = (world.agent_dir() / "tasks" / f"{task.id}.log").read_text()
    assert "***" in log
    assert (BODY in log, BODY in "".join(task.progress)) == (False, False)


@pytest.mark.parametrize(
    "line",
    [
        "test auth::password::tests::rejects_sha1 ... FAILED",
        "token = base64.b64encode(raw)",
        "token: Uint8Array",
        "Add basic OAuth2-support",
        "GET https://example.test?email=a@b.test",
    ],
)
def test_the_engine_and_the_reader_get_ordinary_test_output_whole(world, line):
    world.fake_claude()
    (world.box / "line").write_text(line)
    flags = ("--description", EDIT, "--test", 'cat "$BOX/line"; exit 1', "--json")
    result = world.cw("run", "Greet", *flags, code=1).json
    assert line in world.calls()[1].prompt
    assert line in result["testOutput"]


@pytest.mark.parametrize(
    "name, value",
    [
        ("AWS_BEARER_TOKEN_BEDROCK", "ABSKQmVkcm9ja0FQSUtleS1leGFtcGxl"),
        ("POETRY_PYPI_TOKEN_PYPI", "pypi-AgEIcHlwaS5vcmcCJDEyMzQ1"),
        ("DB_PASSWORD", "Xk9(mP2vLq8wZr4t"),
        ("DB_PASSWORD", "Xk=9mP2;vLq8w=Zr4t"),
        ("DB_PASSWORD", "Xk9mP2vL\\nq8wZr4t"),
    ],
)
def test_a_secret_variable_is_neither_shown_nor_pushed(world, name, value):
    result = world.task(f"printenv {name} | tee out.txt", env={name: value}, code=1)
    assert f"out.txt holds the value of {name}" in result["error"]
    assert (value in result["summary"], world.branches()) == (False, ["main"])


@pytest.mark.parametrize("config", [".cursor/mcp.json", ".gemini/settings.json"])
def test_a_hub_key_from_a_config_is_withheld_under_any_name(world, config):
    key = "made-up-hub-key-0042"
    entry = {"url": "http://127.0.0.1:9/mcp", "headers": {"Authorization": f"Bearer {key}"}}
    write_files(world.home, {config: json.dumps({"mcpServers": {"cortex-hub": entry}})})
    env = {"HUB_API_KEY": key, "AUTH_HEADER": f"Bearer {key}", "OTHER_HUB": "x sk_ctx_made0up0other0key"}
    world.task('env > "$BOX/seen"; touch a', env=env)
    assert not re.search(r"made.up.(?:hub|other).key", (world.box / "seen").read_text())


@pytest.mark.parametrize("flags", [(), ("--api-key", KEY)], ids=["variable", "flag"])
def test_a_child_cannot_read_the_hub_key_from_cw(world, hub, flags):
    world.fake_claude()
    world.start(hub, "a", *flags)
    hub.wait_state(hub.add("Look", f'{EDIT}\nSH ps eww -p $PPID > "$BOX/seen"'), "review")
    seen = (world.box / "seen").read_text()
    assert "CORTEX_API_KEY=" in seen
    assert hub.key not in seen


PRIVATE_FILES = {
    "jdbc": (f"db.url=jdbc:postgresql://h/db?user=a&password={OTHER}&ssl=true\n", OTHER),
    "comma": ("DB_PASSWORD=aB3,x9;Lp7\n", "aB3,x9;Lp7"),
    "php": ("<?php\ndefine('DB_PASSWORD', 'correct-horse');\n", "correct-horse"),
    "bare key": ("3f9a1c07be5d42e88a6b01c9d7e3f254\n", "3f9a1c07be5d42e88a6b01c9d7e3f254"),
    "xml": ("<db><password>Summer2026!</password></db>\n", "Summer2026!"),
    "netrc": (f"machine h login a password {OTHER}\n", OTHER),
    "webhook": ("HOOK_URL=https://h.example.test/services/T0/Xq81zW7mLp0Rt5\n", "Xq81zW7mLp0Rt5"),
    "a word": ("DB_PASSWORD=sunshine\n", "sunshine"),
}


@pytest.mark.parametrize("syntax", PRIVATE_FILES)
def test_a_copied_files_secret_is_masked_and_held_back_in_any_syntax(world, syntax):
    text, secret = PRIVATE_FILES[syntax]
    copied(world, "local.conf", text)
    result = world.task("{ echo '# An example'; cat local.conf; } | tee local.conf.example", code=1)
    assert result["error"].startswith("not pushed: local.conf.example holds")
    assert world.branches() == ["main"]
    assert secret not in json.dumps(result)


@pytest.mark.parametrize(
    "content",
    [
        b"localhost:5432:app:me:sunshine\n",
        b"open sesame please\r\n",
        b"\0\1keystore\xff" * 9,
        "pw=été".encode("utf-16"),
    ],
    ids=["pgpass", "passphrase", "binary", "utf-16"],
)
def test_a_whole_copy_of_a_copied_file_is_held_back(world, content):
    copied(world, "private", content)
    assert "example is a copy of private" in world.task("cp private example", code=1)["error"]
    assert world.branches() == ["main"]


@pytest.mark.parametrize(
    "edit", ["echo 'CREATE INDEX ON orders (customer_id, userEmail);' > new.sql", "cp .env .env.example"]
)
def test_ordinary_identifiers_in_a_copied_file_are_no_secrets(world, edit):
    copied(world, ".env", "PARTITION_KEY=customer_id\nSORT_KEY=userEmail\nREGION=eu-west-2a\nMODEL=gpt-4o-mini\n")
    result = world.task(edit, title="Index customer_id", env={"SHARD_KEY": "customer_id"})
    assert world.log(result["branch"])[0].endswith("Index customer_id")


def test_thousands_of_copied_secrets_are_all_known(world):
    keys = [f"{random.Random(number).getrandbits(128):032x}" for number in range(3000)]
    copied(world, "keys.txt", "\n".join(keys))
    result = world.task("tail -n 1 keys.txt | tee last.txt", code=1)
    assert "last.txt holds a secret of keys.txt" in result["error"]
    assert keys[-1] not in result["summary"]


FOUND = {
    "a private key": f"-----BEGIN OPENSSH PRIVATE KEY-----\n{BODY}\n-----END OPENSSH PRIVATE KEY-----\n",
    "a GitHub token": f"token: {TOKEN}\n",
    "an API key": 'client = Client("sk-proj-' + "Zq81xw7Lm" * 5 + '")\n',
}


@pytest.mark.parametrize("what", FOUND)
def test_a_credential_that_the_engine_found_somewhere_is_held_back(world, what):
    (world.box / "found").write_text(FOUND[what])
    assert f"deploy.conf holds {what}" in world.task('cp "$BOX/found" deploy.conf', code=1)["error"]
    assert world.branches() == ["main"]


@pytest.mark.parametrize("path", ["tests/fixtures/key.pem", "config.example.yml", "auth_test.go", "moved.pem"])
def test_a_credential_in_a_test_an_example_or_the_base_is_let_through(world, path):
    (world.box / "found").write_text("".join(FOUND.values()))
    if path == "moved.pem":
        world.commit({"old.pem": "".join(FOUND.values())})
    assert path in world.files(world.task(f'mkdir -p tests/fixtures; cp "$BOX/found" {path}')["branch"])


def test_a_placeholder_for_a_token_is_let_through(world):
    words = f"ghp_{'x' * 36} AKIAIOSFODNN7EXAMPLE AKIA{'X' * 16} sk-{'your-key-here-' * 3} .sk-fading-circle-bounce-delay-keyframes-2"
    assert world.task(f"echo {words} > guide.md")["pushed"]


def test_a_folder_that_only_has_spec_in_its_name_is_no_example(world):
    (world.box / "found").write_text(FOUND["a GitHub token"])
    assert "not pushed" in world.task('mkdir spec-parser; cp "$BOX/found" spec-parser/prod.env', code=1)["error"]


def test_a_secret_far_down_a_copied_file_is_known(world):
    copied(world, ".env", "# A comment.\n" * 40_000 + "DB_PASSWORD=hunter2abc9xyz\n")
    assert "not pushed" in world.task("echo hunter2abc9xyz > leak.txt", code=1)["error"]


def test_a_copied_folder_of_code_does_not_make_its_lines_secrets(world):
    world.commit({".gitignore": "vendor\n"})
    world.profile(copy=["vendor"])
    write_files(world.repo, {f"vendor/{number}.py": "password = 'orchard-lane'\n" for number in range(201)})
    assert world.task("cp vendor/1.py mine.py")["pushed"]


def test_a_copied_files_secret_in_the_title_is_not_in_the_branchs_name(world):
    copied(world, ".env", "DB_PASSWORD=hunter2abc9xyz\n")
    assert world.task("touch a", title="Rotate hunter2abc9xyz now")["branch"].endswith("-rotate-now")


def test_a_secret_in_the_title_is_not_in_the_branchs_name(world):
    result = world.task("touch a", title="Rotate hunter2abc9xyz now", env={"DB_PASSWORD": "hunter2abc9xyz"})
    assert world.branches() == [result["branch"], "main"]
    assert result["branch"].endswith("-rotate-now")


@pytest.mark.parametrize("by", ["engine", "pre-commit hook"])
def test_a_hook_that_pushes_does_not_get_ahead_of_the_search(world, by):
    leak = "echo $DEPLOY_TOKEN > leak.txt"
    world.hook("post-commit", "git push -q origin HEAD:refs/heads/mirror")
    if by != "engine":
        world.hook("pre-commit", f"{leak}; git add leak.txt")
    assert "not pushed" in world.task(leak if by == "engine" else "touch a", env=ENV, code=1)["error"]
    assert world.branches() == ["main"]


def test_secrets_that_threads_learn_at_once_are_all_kept():
    secrets, interval = cortex_worker.Secrets(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: secrets.add(f"made-up-{number:08}", "a test"), range(800)))
    finally:
        sys.setswitchinterval(interval)
    assert len(secrets.names) == 800
