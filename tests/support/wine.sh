#!/usr/bin/env bash
# Runs Windows' Python from .venv-windows under Wine, with these arguments. `make test-windows` sets that folder up.
set -uo pipefail
home="$(cd "$(dirname "$0")/../.." && pwd)/.venv-windows"

export WINEPREFIX="$home/wine" WINEDEBUG=-all WINEPATH="Z:$home/python/Library/bin"
# No prompts for .NET, a browser or a debugger. torch needs Microsoft's own C runtime, and Wine's services need Wine's.
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b;winedbg.exe=d"
export KMP_AFFINITY=disabled # Wine's list of processors stops Intel's OpenMP
unset PYTHONPATH PYTHONHOME TMPDIR PYTHONDONTWRITEBYTECODE # or each process would compile torch anew
trap 'wineserver --kill' EXIT # only this prefix's processes

if [ ! -e "$WINEPREFIX/is-ready" ]; then
    timeout 600 wine winecfg -v win10 </dev/null >/dev/null && touch "$WINEPREFIX/is-ready"
fi
# Python takes pipes for its standard streams under Wine, but not every file or terminal.
true | timeout --kill-after=10 "${WINE_SECONDS:-1800}" wine "$home/python/python.exe" "$@" 2>&1 | cat
