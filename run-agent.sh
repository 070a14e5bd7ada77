#!/bin/sh
# Finds Python, gets cortex_worker.py, and hands over to it:
#
#   curl -fsSL https://HUB/conductor/run-agent.sh | CORTEX_API_KEY=... bash -s -- start --daemon --hub https://HUB
#
# Nothing runs before the last line, so a download that is cut off does nothing.

say() { printf '[cortex] %s\n' "$*" >&2; }

fail() {
  say "$*"
  exit 1
}

find_python() {
  for python in python3 python3.14 python3.13 python3.12 python3.11 python3.10 python3.9 python; do
    "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null && return
  done
  fail "cw needs Python 3.9 or later. Install python3 with your package manager, or from https://www.python.org/downloads"
}

find_hub() {
  hub=${CORTEX_HUB_URL:-} flag=
  for word in "$@"; do
    [ "$flag" != --hub ] || hub=$word
    case $word in --hub=*) hub=${word#--hub=} ;; esac
    flag=$word
  done
  [ -n "$hub" ] || hub=$("$python" -I -S "$installed" hub-url 2>/dev/null)
  hub=$(printf %s "$hub" | sed 's/[[:space:]]//g; s/[?#].*//; s,^ws,http,; s,/*$,,; s,/mcp$,,; s,/ws/conductor$,,; s,/*$,,')
}

# A download is judged by its content: a stock hub serves either worker under one name.
download() {
  case $1 in
  https://*) protocols="=https" ;;
  http://*) protocols="=http,https" ;;
  *) return 1 ;;
  esac
  command -v curl >/dev/null || say "curl is not installed"
  curl -fsL --proto "$protocols" --proto-redir "$protocols" --connect-timeout 15 --max-time 120 \
    --max-filesize 8388608 -A cw/install -o "$staged" "$1" &&
    grep -q '^__version__ = "' "$staged" && [ -n "$("$python" -I -S "$staged" version 2>/dev/null)" ]
}

find_file() {
  # Piped, $0 is the shell's name, and the current folder is not to be trusted.
  file=$(dirname "$0")/cortex_worker.py
  case $0 in
  *run-agent*.sh) [ -f "$0" ] && [ -f "$file" ] && return ;;
  esac
  find_hub "$@"
  file=$staged
  for url in "${CORTEX_WORKER_URL:-$(cat "$home/source-url" 2>/dev/null)}" \
    "$hub/conductor/worker.py" "$hub/conductor/worker.mjs"; do
    download "$url" && return
  done
  file=$installed
  [ -f "$file" ] || fail "no source has cortex_worker.py. Give --hub URL of a hub that serves it" \
    "(its operator's page is docs/serving.md), or set CORTEX_WORKER_URL to the file's address."
  say "no source has cortex_worker.py; using the installed copy"
}

main() {
  set -u
  home=${CORTEX_WORKER_HOME:-$HOME/.cortex/worker}
  installed=$home/cortex_worker.py
  find_python </dev/null
  folder=$(mktemp -d) || fail "cannot make a temporary folder"
  trap 'rm -rf "$folder"' EXIT
  staged=$folder/cortex_worker.py
  find_file "$@" </dev/null
  "$python" -I -S "$file" install -- "$@" </dev/null || exit
  rm -rf "$folder"
  exec "$python" -I -S "$installed" "$@"
}

{ main "$@"; }
