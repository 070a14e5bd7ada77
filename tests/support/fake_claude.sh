#!/bin/sh
# A fast stand-in for claude. Call N leaves $BOX/calls/N.prompt and N.args (NUL after each).
#
# Its work is $BOX/engine.sh if that exists, else the prompt's lines that start with "SH ".
# That script runs in this shell, with $PROMPT (a path), $CALL and $SESSION: it can print events,
# set SAY (the result's text), or exit before the result.

export BOX="${BOX:-$HOME/../box}" # a service has no such variable

case "$1 $2" in
"--version "*)
  echo "2.1.358 (Claude Code)"
  exit 0
  ;;
"auth status")
  if [ -e "$BOX/logged-out" ]; then
    echo '{"loggedIn":false}'
    exit 1
  fi
  echo '{"loggedIn":true}'
  exit 0
  ;;
esac

# cw's one-line question is no call. It is answered by $BOX/trial.sh, or else with success.
case $PWD in
*/probe-claude/*)
  echo >>"$BOX/trials"
  # shellcheck source=/dev/null
  [ ! -e "$BOX/trial.sh" ] || . "$BOX/trial.sh"
  echo '{"type":"result","subtype":"success","is_error":false,"result":"OK"}'
  exit 0
  ;;
esac

[ -d "$BOX/calls" ] || mkdir -p "$BOX/calls" || exit 1
# With noclobber, two engines that start at once cannot take the same number.
CALL=1
set -C
until true 2>/dev/null >"$BOX/calls/$CALL.prompt"; do
  [ -e "$BOX/calls/$CALL.prompt" ] || exit 1
  CALL=$((CALL + 1))
done
set +C
PROMPT=$BOX/calls/$CALL.prompt
cat >"$PROMPT"
printf '%s\0' "$@" >"$BOX/calls/$CALL.args"

SESSION=$(printf '00000000-0000-4000-8000-%012d' "$CALL")
fake_mode=default fake_model=claude-opus-5-6 fake_flag=
for fake_arg; do
  case $fake_flag in
  --resume) SESSION=$fake_arg ;;
  --permission-mode) fake_mode=$fake_arg ;;
  --model) fake_model=$fake_arg ;;
  esac
  fake_flag=$fake_arg
done
export PROMPT CALL SESSION

printf '{"type":"system","subtype":"init","session_id":"%s","model":"%s","permissionMode":"%s","mcp_servers":[]}\n' \
  "$SESSION" "$fake_model" "$fake_mode"

fake_script=$BOX/engine.sh
if [ ! -e "$fake_script" ]; then
  fake_script=$BOX/calls/$CALL.sh
  sed -n 's/^SH //p' "$PROMPT" >"$fake_script"
fi
# shellcheck source=/dev/null
. "$fake_script"

fake_text=Done.
if [ -n "${SAY+set}" ]; then
  fake_text=$(printf '%s\n' "$SAY" | sed 's/[\\"]/\\&/g; s/\t/\\t/g; s/\r/\\r/g; $!s/$/\\n/' | tr -d '\n')
fi
printf '{"type":"result","subtype":"success","is_error":false,"session_id":"%s","result":"%s",%s,%s}\n' \
  "$SESSION" "$fake_text" '"total_cost_usd":0.01,"permission_denials":[]' \
  '"usage":{"input_tokens":60,"cache_creation_input_tokens":0,"cache_read_input_tokens":40,"output_tokens":20}'
