#!/usr/bin/env python3
"""A scripted stand-in for the model APIs, so tests can run the real claude, codex and gemini.

    model_stub.py [--port N] [--log FILE] [--mcp-key KEY] [STEP ...]

It listens on 127.0.0.1 and prints its URL as its first line, once it is ready. Run it and
the engine in a loopback-only network namespace, with an empty environment and a scratch
HOME. tests/data/captures has recordings of what the engines do with its answers.

Scripts
-------
A script is a list of steps, one for each model answer. Put it in the prompt, each step on
a line of its own that starts with "STUB ". A prompt without such lines gets the STEP
arguments, or else: write hello.txt hello / run cat hello.txt / say Wrote hello.txt.

    write PATH TEXT   create PATH holding TEXT and a newline, with the engine's edit tool
    run COMMAND       run COMMAND with the engine's shell tool
    mcp SERVER [TOOL] call TOOL (default stub_ping) on the MCP server the engine knows as SERVER
    tool NAME [JSON]  call any tool, with these arguments
    say TEXT          answer TEXT and end the turn; after the last step comes "say Done."
    hang [SECONDS]    stay silent (default 3600), then say "Done."
    fail NAME [SECS]  refuse this request and every retry of it. NAME is one of
                        usage_limit  the plan is used up and resets in SECS (default 7200)
                        credit       no credit left (gemini: the daily quota is used up)
                        rate_limit   a passing 429
                        overloaded   529 or 503
                        auth         401; a request that carries no key gets this too
                        bad_model    404
    once NAME STEP    fail as NAME the first time this stub meets this line; then do STEP
    raw JSON          answer [status, body] or [status, body, headers]; a body that is a
                      list goes out as server-sent events

The step that is due is worked out from the conversation, so one stub serves many runs at
once. A failed turn has not ended: resume it with new STUB lines, or it fails again. Each
answer counts 100 input tokens, 40 of them cached, and 20 output tokens. URL/mcp is an HTTP
MCP server that wants "Authorization: Bearer KEY"; its tools, stub_ping, cortex_task_status
and cortex_task_update, answer "pong".
--log gets one JSON line for each request: time, method, path, step and body.

Pointing the engines at it
--------------------------
claude (2.1.358):

    ANTHROPIC_BASE_URL=URL ANTHROPIC_API_KEY=made-up
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 DISABLE_AUTOUPDATER=1 DISABLE_TELEMETRY=1

    usage_limit reads as a plan limit only with CLAUDE_CODE_OAUTH_TOKEN=sk-ant-oat01-made-up
    in place of the key. CLAUDE_CODE_MAX_RETRIES=0 saves three minutes of retries.

codex (0.177.4): CODEX_API_KEY=made-up, and in ~/.codex/config.toml:

    openai_base_url = "URL/v1"
    chatgpt_base_url = "URL/backend-api/"
    check_for_update_on_startup = false
    analytics.enabled = false
    features.enable_request_compression = false

    `codex login status` ignores that variable; to satisfy it, run
    `echo made-up | codex login --with-api-key`. With a made-up ChatGPT login, also set
    CODEX_REFRESH_TOKEN_URL_OVERRIDE=URL/oauth/token, which always answers "expired".
    The WebSocket error on stderr is harmless: the stub speaks plain HTTP only.

gemini (0.72.0): GOOGLE_GEMINI_BASE_URL=URL GEMINI_API_KEY=made-up
GEMINI_CLI_TRUST_WORKSPACE=true, and in ~/.gemini/settings.json:

    {"security": {"auth": {"selectedType": "gemini-api-key"}},
     "privacy": {"usageStatisticsEnabled": false}, "telemetry": {"enabled": false},
     "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false,
                 "maxAttempts": 1}}

    Without selectedType it exits 41. maxAttempts saves four minutes of retries; leave it
    out for "once". Without -m, one more request picks the model and adds to the tokens.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, ClassVar

Json = dict[str, Any]
Failure = tuple[int, Json, dict[str, str]]  # status, body, headers
Events = list[Json]

DEFAULT_SCRIPT = ["write hello.txt hello", "run cat hello.txt", "say Wrote hello.txt."]
PREAMBLE = "Working on it."  # sent with each tool call; any other model text ends a turn
MCP_TOOL = "stub_ping"
TOKENS_IN, TOKENS_CACHED, TOKENS_OUT = 100, 40, 20  # per reply; IN includes CACHED
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")
# Gemini CLI asks small JSON questions of its own (which model? who speaks next?).
GEMINI_SIDE_ANSWER = {"complexity_reasoning": "stub", "complexity_score": 1, "reasoning": "stub",
                      "model_choice": "flash", "next_speaker": "user"}


@dataclass
class Reply:
    """One model answer: some text and at most one tool call."""

    text: str
    tool: str = ""
    args: Json = field(default_factory=dict)


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:12]}"


def tool_of(step: str) -> str:
    return step.partition(" ")[2] or MCP_TOOL


def walk(node: Any) -> Iterator[Json]:
    """Yield every JSON object inside node."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from walk(child)


def next_step(messages: list[Json], default: list[str]) -> str:
    """Work out from the conversation alone which step is due, so retries are harmless."""
    script, done = default, 0
    for message in messages:
        parts = message.get("content") or message.get("parts") or [message]
        for part in [{"text": parts}] if isinstance(parts, str) else parts:
            text, kind = part.get("text", ""), part.get("type", "")
            if "functionResponse" in part or kind == "tool_result" or kind.endswith("call_output"):
                done += 1
            elif message.get("role") in ("assistant", "model"):
                if text and text != PREAMBLE:
                    script, done = default, 0
            elif steps := re.findall(r"^STUB (.+?)\r?$", text, re.MULTILINE):
                script, done = steps, 0
    return script[done] if done < len(script) else "say Done."


class Anthropic:
    """POST /v1/messages"""

    @staticmethod
    def call(verb: str, rest: str, request: Json) -> Reply:
        if verb == "write":
            path, _, text = rest.partition(" ")
            return Reply(PREAMBLE, "Write", {"file_path": path, "content": text + "\n"})
        if verb == "run":
            return Reply(PREAMBLE, "Bash", {"command": rest})
        return Reply(PREAMBLE, f"mcp__{rest.split()[0]}__{tool_of(rest)}")

    @staticmethod
    def failure(name: str, wait: int, model: str) -> Failure:
        unified = {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-reset": str(int(time.time()) + wait),
            "anthropic-ratelimit-unified-representative-claim":
                "five_hour" if wait <= 5 * 3600 else "seven_day",
        }
        status, kind, text = {
            "usage_limit": (429, "rate_limit_error", (
                "This request would exceed your account's rate limit. Please try again later.")),
            "rate_limit": (429, "rate_limit_error", (
                "This request would exceed the rate limit for your organization of 30,000 input "
                "tokens per minute.")),
            "credit": (400, "invalid_request_error", (
                "Your credit balance is too low to access the Anthropic API. Please go to "
                "Plans & Billing to upgrade or purchase credits.")),
            "auth": (401, "authentication_error", "invalid x-api-key"),
            "overloaded": (529, "overloaded_error", "Overloaded"),
            "bad_model": (404, "not_found_error", f"model: {model}"),
        }[name]
        body = {"type": "error", "error": {"type": kind, "message": text}}
        return status, body, unified if name == "usage_limit" else {}

    @staticmethod
    def whole(reply: Reply, model: str) -> Json:
        blocks: Events = [{"type": "text", "text": reply.text}]
        if reply.tool:
            blocks.append({"type": "tool_use", "id": new_id("toolu"), "name": reply.tool,
                           "input": reply.args})
        usage = {"input_tokens": TOKENS_IN - TOKENS_CACHED, "output_tokens": TOKENS_OUT,
                 "cache_read_input_tokens": TOKENS_CACHED, "cache_creation_input_tokens": 0}
        return {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model,
                "content": blocks, "stop_reason": "tool_use" if reply.tool else "end_turn",
                "stop_sequence": None, "usage": usage}

    @staticmethod
    def stream(whole: Json) -> Events:
        head = {**whole, "content": [], "stop_reason": None,
                "usage": {**whole["usage"], "output_tokens": 1}}
        events: Events = [{"type": "message_start", "message": head}]
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
            else:
                start = {**block, "input": {}}
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            events += [{"type": "content_block_start", "index": index, "content_block": start},
                       {"type": "content_block_delta", "index": index, "delta": delta},
                       {"type": "content_block_stop", "index": index}]
        # claude's auto mode runs a command only when the server has passed it.
        passed = {block["id"]: {"type": "evaluated", "outcome": "not_flagged"}
                  for block in whole["content"] if block["type"] == "tool_use"}
        verdict = {"type": "dangerous_tool_use",
                   "status": {"type": "available", "tool_uses": passed}}
        return [*events,
                {"type": "message_delta", "usage": whole["usage"],
                 "delta": {"stop_reason": whole["stop_reason"], "stop_sequence": None,
                           "safeguard_results": [verdict]}},
                {"type": "message_stop"}]


class OpenAI:
    """POST /v1/responses"""

    @staticmethod
    def call(verb: str, rest: str, request: Json) -> Reply:
        offered = {node.get("name") for node in walk(request) if "description" in node}
        args: Json = {}
        if verb == "write":
            path, _, text = rest.partition(" ")
            patch = f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch\n"
            tool, args = "apply_patch", {"input": patch}
            if not offered & {"apply_patch", "exec"}:  # a model name that Codex does not know
                command = f"printf '%s\\n' {shlex.quote(text)} > {shlex.quote(path)}"
                tool, args = "exec_command", {"cmd": command}
        elif verb == "run":
            tool, args = "exec_command", {"cmd": rest, "yield_time_ms": 30000}
        else:
            tool = f"mcp__{rest.split()[0].replace('-', '_')}__{tool_of(rest)}"
        if "exec" in offered:  # "code mode": tools are called from a JavaScript snippet
            code = f"text(await tools.{tool}({json.dumps(args.get('input', args))}))"
            tool, args = "exec", {"input": code}
        return Reply(PREAMBLE, tool, args)

    @staticmethod
    def failure(name: str, wait: int, model: str) -> Failure:
        status, kind, code, text = {
            "usage_limit": (429, "usage_limit_reached", None, "The usage limit has been reached"),
            "rate_limit": (429, "tokens", "rate_limit_exceeded", (
                f"Rate limit reached for {model} on tokens per min (TPM): Limit 30000. "
                "Please try again in 2s.")),
            "credit": (429, "insufficient_quota", "insufficient_quota", (
                "You exceeded your current quota, please check your plan and billing details.")),
            "auth": (401, "invalid_request_error", "invalid_api_key",
                     "Incorrect API key provided."),
            "overloaded": (503, "server_error", "server_is_overloaded",
                           "The server is overloaded."),
            "bad_model": (404, "invalid_request_error", "model_not_found",
                          f"The model `{model}` does not exist or you do not have access to it."),
        }[name]
        error: Json = {"type": kind, "code": code, "message": text}
        headers = {}
        if name == "usage_limit":
            reset = int(time.time()) + wait
            error.update(plan_type="plus", resets_at=reset, resets_in_seconds=wait)
            headers = {"x-codex-primary-used-percent": "100",
                       "x-codex-primary-window-minutes": "300" if wait <= 5 * 3600 else "10080",
                       "x-codex-primary-reset-at": str(reset)}
        return status, {"error": error}, headers

    @staticmethod
    def whole(reply: Reply, model: str) -> Json:
        items: Events = [{"type": "message", "id": new_id("msg"), "role": "assistant",
                          "content": [{"type": "output_text", "text": reply.text}]}]
        call = {"call_id": new_id("call"), "name": reply.tool}
        if "input" in reply.args:
            items.append({"type": "custom_tool_call", **call, **reply.args})
        elif reply.tool:
            if reply.tool.startswith("mcp__"):
                call["namespace"], _, call["name"] = reply.tool.rpartition("__")
            items.append({"type": "function_call", **call, "arguments": json.dumps(reply.args)})
        usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT,
                 "input_tokens_details": {"cached_tokens": TOKENS_CACHED},
                 "total_tokens": TOKENS_IN + TOKENS_OUT}
        return {"id": new_id("resp"), "model": model, "output": items, "usage": usage}

    @staticmethod
    def stream(whole: Json) -> Events:
        return [{"type": "response.created", "response": {"id": whole["id"]}},
                *({"type": "response.output_item.done", "item": item} for item in whole["output"]),
                {"type": "response.completed", "response": whole}]


class Gemini:
    """POST /v1beta/models/MODEL:generateContent and :streamGenerateContent"""

    @staticmethod
    def call(verb: str, rest: str, request: Json) -> Reply:
        if verb == "write":
            path, _, text = rest.partition(" ")
            return Reply(PREAMBLE, "write_file", {"file_path": path, "content": text + "\n"})
        if verb == "run":
            return Reply(PREAMBLE, "run_shell_command", {"command": rest})
        return Reply(PREAMBLE, f"mcp_{rest.split()[0]}_{tool_of(rest)}")

    @staticmethod
    def failure(name: str, wait: int, model: str) -> Failure:
        rpc = "type.googleapis.com/google.rpc."
        status, kind, text = {
            "usage_limit": (429, "RESOURCE_EXHAUSTED", (
                "You have exhausted your capacity on this model. Your quota will reset after "
                f"{wait // 3600}h{wait // 60 % 60}m{wait % 60}s.")),
            "rate_limit": (429, "RESOURCE_EXHAUSTED",
                           "Resource has been exhausted (e.g. check quota)."),
            "credit": (429, "RESOURCE_EXHAUSTED", (
                "You exceeded your current quota, please check your plan and billing details.")),
            "auth": (401, "UNAUTHENTICATED", "Request had invalid authentication credentials."),
            "overloaded": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
            "bad_model": (404, "NOT_FOUND", (
                f"models/{model} is not found for API version v1beta, or is not supported for "
                "generateContent.")),
        }[name]
        details: dict[str, Events] = {
            "usage_limit": [{"@type": rpc + "ErrorInfo", "reason": "QUOTA_EXHAUSTED",
                             "domain": "cloudcode-pa.googleapis.com"},
                            {"@type": rpc + "RetryInfo", "retryDelay": f"{wait}s"}],
            "credit": [{"@type": rpc + "QuotaFailure",
                        "violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}],
        }
        error: Json = {"code": status, "message": text, "status": kind}
        if name in details:
            error["details"] = details[name]
        return status, {"error": error}, {}

    @staticmethod
    def whole(reply: Reply, model: str) -> Json:
        parts: Events = [{"text": reply.text}]
        if reply.tool:
            parts.append({"functionCall": {"name": reply.tool, "args": reply.args}})
        usage = {"promptTokenCount": TOKENS_IN, "cachedContentTokenCount": TOKENS_CACHED,
                 "candidatesTokenCount": TOKENS_OUT, "totalTokenCount": TOKENS_IN + TOKENS_OUT}
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}

    @staticmethod
    def stream(whole: Json) -> Events:
        """Split the text over two chunks, as the real API splits it over many."""
        candidate = whole["candidates"][0]
        first, *others = candidate["content"]["parts"]
        text, cut = first["text"], len(first["text"]) // 2
        head = {"content": {"role": "model", "parts": [{"text": text[:cut]}]}}
        tail = {**candidate, "content": {"role": "model", "parts": [{"text": text[cut:]}, *others]}}
        return [{"candidates": [head]}, {**whole, "candidates": [tail]}]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    script: list[str] = DEFAULT_SCRIPT
    log_path: Path | None = None
    mcp_key = ""
    failed_once: ClassVar[set[str]] = set()

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet; --log records the requests."""

    def record(self, body: Json, step: str = "") -> None:
        if self.log_path:
            entry = {"time": time.time(), "method": self.command, "path": self.path, "step": step,
                     "body": body}
            with self.log_path.open("a", encoding="utf-8") as log:
                log.write(json.dumps(entry) + "\n")

    def send(self, status: int, body: Json | Events | None = None,
             headers: dict[str, str] | None = None) -> None:
        """Send an object as JSON, a list as server-sent events."""
        if isinstance(body, list):
            kind = "text/event-stream"
            text = "".join((f"event: {event['type']}\n" if "type" in event else "")
                           + f"data: {json.dumps(event)}\n\n" for event in body)
        else:
            kind, text = "application/json", "" if body is None else json.dumps(body)
        try:
            self.send_response(status)
            for name, value in {"content-type": kind, "content-length": str(len(text)),
                                **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode("ascii"))
        except ConnectionError:
            pass  # the CLI was stopped while it waited

    def do_GET(self) -> None:
        self.record({})
        # 426 makes Codex drop its WebSocket attempt at once and use plain HTTP.
        self.send(426 if "upgrade" in self.headers else 405 if self.path == "/mcp" else 404)

    do_HEAD = do_DELETE = do_GET

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        path = self.path.partition("?")[0]
        if path == "/oauth/token":  # Codex renewing a ChatGPT login after a 401
            self.record({})
            return self.send(401, {"error": {"code": "refresh_token_expired"}})
        try:
            if "content-encoding" in self.headers:
                raise ValueError("compressed body; see the Codex settings in --help")
            request = json.loads(raw)
            if path == "/mcp":
                self.answer_mcp(request)
            elif path.endswith("/messages"):
                self.answer(Anthropic(), request, request["messages"], request["model"])
            elif path.endswith("/responses"):
                self.answer(OpenAI(), request, request["input"], request["model"])
            elif match := re.search(r"/models/([^:]+):(streamG|g)enerateContent$", path):
                self.answer(Gemini(), request, request["contents"], match[1])
            else:
                self.record(request)
                self.send(404)
        except (LookupError, TypeError, ValueError) as error:
            text = f"model_stub: bad request or step: {error!r:.200}"
            self.send(400, {"error": {"message": text}})

    def answer(self, api: Anthropic | OpenAI | Gemini, request: Json, messages: list[Json],
               model: str) -> None:
        step = next_step(messages, self.script)
        if request.get("generationConfig", {}).get("responseMimeType") == "application/json":
            step = "say " + json.dumps(GEMINI_SIDE_ANSWER)
        if not any(self.headers.get(name) for name in KEY_HEADERS):
            step = "fail auth"  # Codex sends its request even when logged out
        if step.startswith("once "):
            _, name, then = step.split(" ", 2)
            seen = step in self.failed_once
            self.failed_once.add(step)
            step = then if seen else f"fail {name}"
        if messages[-1].get("type") == "compaction_trigger":  # Codex resuming with another model
            self.record(request, "compaction")
            summary = {"type": "compaction", "encrypted_content": "stub"}
            return self.send(200, api.stream({**api.whole(Reply(""), model), "output": [summary]}))
        self.record(request, step)
        verb, _, rest = step.partition(" ")
        if verb == "fail":
            name, _, wait = rest.partition(" ")
            return self.send(*api.failure(name, int(wait or 7200), model))
        if verb == "raw":
            return self.send(*json.loads(rest))
        if verb == "hang":
            time.sleep(float(rest or 3600))
            reply = Reply("Done.")
        elif verb == "say":
            reply = Reply(rest)
        elif verb == "tool":
            name, _, args = rest.partition(" ")
            reply = Reply(PREAMBLE, name, json.loads(args or "{}"))
        elif verb in ("write", "run", "mcp"):
            reply = api.call(verb, rest, request)
        else:
            raise ValueError(step)
        whole = api.whole(reply, model)
        streamed = request.get("stream") or ":stream" in self.path
        self.send(200, api.stream(whole) if streamed else whole)

    def answer_mcp(self, request: Json) -> None:
        allowed = self.headers.get("authorization") == f"Bearer {self.mcp_key}"
        self.record(request, "key accepted" if allowed else "key refused")
        if not allowed:
            return self.send(401, {"error": "wrong or missing bearer key"})
        if "id" not in request:
            return self.send(202)
        results: dict[str, Json] = {
            "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                           "serverInfo": {"name": "model_stub", "version": "1"}},
            "tools/list": {"tools": [{"name": name, "description": "Answers pong.",
                                      "inputSchema": {"type": "object", "properties": {}}}
                                     for name in (MCP_TOOL, "cortex_task_status", "cortex_task_update")]},
            "tools/call": {"content": [{"type": "text", "text": "pong"}]},
            "ping": {},
        }
        outcome: Json = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] in results:
            outcome = {"result": results[request["method"]]}
        self.send(200, {"jsonrpc": "2.0", "id": request["id"], **outcome})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="script for prompts without one")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--log", type=Path, help="append each request to this JSON-lines file")
    parser.add_argument("--mcp-key", default="stub-mcp-key", help="bearer key that /mcp accepts")
    options = parser.parse_args()
    Handler.script = options.steps or DEFAULT_SCRIPT
    Handler.log_path, Handler.mcp_key = options.log, options.mcp_key
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
