# Finds Python, gets cortex_worker.py, and hands over to it. For Windows PowerShell 5.1 and PowerShell 7:
#
#   $env:CORTEX_API_KEY = '...'
#   & ([scriptblock]::Create((irm https://HUB/conductor/run-agent.ps1))) start --daemon --hub https://HUB
#
# It is one block, so a download that is cut off does not parse, and does nothing.
& {
    param([string[]]$Words, [string]$ScriptFile)
    $ErrorActionPreference = 'Continue'  # with Stop, 5.1 takes a program's stderr for a failure
    $ProgressPreference = 'SilentlyContinue'
    $global:LASTEXITCODE = 1

    function Say([string]$Text) { [Console]::Error.WriteLine("[cortex] $Text") }

    # Each is run, as the Store's alias is found like a real one but only prints an advertisement.
    function Find-Python {
        $probe = 'import sys; sys.exit(0 if sys.version_info >= (3, 9) else 1)'
        foreach ($found in Get-Command py, python3, python -CommandType Application -All -ErrorAction Ignore) {
            & $found.Path -I -S -c $probe 2>&1 | Out-Null
            if ($LASTEXITCODE -eq 0) { return $found.Path }
        }
    }

    function Find-Hub {
        $hub = $env:CORTEX_HUB_URL
        for ($i = 0; $i -lt $Words.Count; $i++) {
            if ($Words[$i] -eq '--hub') { $hub = $Words[$i + 1] }
            if ($Words[$i] -like '--hub=*') { $hub = $Words[$i].Substring(6) }
        }
        if (-not $hub) { $hub = & $python -I -S $installed hub-url 2>$null }
        "$hub".Trim() -replace '[?#].*' -replace '^ws', 'http' -replace '/+$' -replace '/(mcp|ws/conductor)$' -replace '/+$'
    }

    # A download is judged by its content: a stock hub serves either worker under one name.
    function Get-Worker([string]$Url) {
        if ($Url -notmatch '^https?://') { return $false }
        try {
            [Net.ServicePointManager]::SecurityProtocol = [Net.ServicePointManager]::SecurityProtocol -bor 3072  # TLS 1.2
            $answer = Invoke-WebRequest $Url -OutFile $staged -PassThru -UseBasicParsing -UserAgent cw/install -TimeoutSec 120 -ErrorAction Stop
        } catch { return $false }
        # PowerShell 7 refuses a redirect from https to http by itself; 5.1 follows it.
        if ($Url -like 'https:*' -and $answer.BaseResponse.ResponseUri.Scheme -eq 'http') { return $false }
        (Select-String -LiteralPath $staged -Pattern '^__version__ = "' -Quiet) -and (& $python -I -S $staged version 2>$null)
    }

    function Find-File {
        if ($ScriptFile) {
            $beside = Join-Path (Split-Path $ScriptFile) cortex_worker.py
            if (Test-Path -LiteralPath $beside) { return $beside }
        }
        $hub, $chosen = (Find-Hub), $env:CORTEX_WORKER_URL
        if (-not $chosen) { $chosen = Get-Content -LiteralPath (Join-Path $folder source-url) -ErrorAction Ignore }
        foreach ($url in "$chosen", "$hub/conductor/worker.py", "$hub/conductor/worker.mjs") {
            if (Get-Worker $url) { return $staged }
        }
        if (Test-Path -LiteralPath $installed) {
            Say 'no source has cortex_worker.py; using the installed copy'
            return $installed
        }
        Say ("no source has cortex_worker.py. Give --hub URL of a hub that serves it (its operator's page is " +
            "docs/serving.md), or set CORTEX_WORKER_URL to the file's address.")
    }

    $folder = $env:CORTEX_WORKER_HOME
    if (-not $folder) { $folder = Join-Path (Join-Path $HOME .cortex) worker }
    $installed = Join-Path $folder cortex_worker.py
    $staged = Join-Path ([IO.Path]::GetTempPath()) "cortex_worker_$([guid]::NewGuid()).py"
    $python = Find-Python
    if (-not $python) {
        Say 'cw needs Python 3.9 or later. Run: winget install -e --id Python.Python.3.12, then open a new terminal.'
        $global:LASTEXITCODE = 1
        return
    }
    try {
        $file = Find-File
        $global:LASTEXITCODE = 1
        if ($file) { & $python -I -S $file install '--' @Words }
    } finally { Remove-Item -LiteralPath $staged -ErrorAction Ignore }
    if ($LASTEXITCODE -eq 0) { & $python -I -S $installed @Words }
} @($args | ForEach-Object { $_ -join ',' }) $MyInvocation.MyCommand.Path  # an unquoted a,b arrives as a list
# Outside a file, exit would close the user's own shell.
if ($MyInvocation.MyCommand.Path) { exit $LASTEXITCODE }
