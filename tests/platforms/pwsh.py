"""PowerShell 7, and a check that a script keeps to the syntax of Windows PowerShell 5.1."""

import tempfile
from pathlib import Path

from .process import Process, checked
from .tools import SYSTEM_PATH, installed

FIND_PROBLEMS = r"""
$ErrorActionPreference = 'Stop'
$tokens = $errors = $null
$tree = [Management.Automation.Language.Parser]::ParseFile($env:SCRIPT, [ref]$tokens, [ref]$errors)
foreach ($problem in $errors) { "line $($problem.Extent.StartLineNumber): $($problem.Message)" }
foreach ($node in $tree.FindAll({ $true }, $true)) {
    $syntax = switch ($node.GetType().Name) {
        'BinaryExpressionAst' { if ($node.Operator -eq 'QuestionQuestion') { '??' } }
        'AssignmentStatementAst' { if ($node.Operator -eq 'QuestionQuestionEquals') { '??=' } }
        'MemberExpressionAst' { if ($node.NullConditional) { '?.' } }
        'InvokeMemberExpressionAst' { if ($node.NullConditional) { '?.' } }
        'IndexExpressionAst' { if ($node.NullConditional) { '?[]' } }
        'PipelineChainAst' { if ($node.Operator -eq 'AndAnd') { '&&' } else { '||' } }
        'TernaryExpressionAst' { 'the ternary operator' }
        'PipelineAst' { if ($node.Background) { 'a trailing &' } }
        'ScriptBlockAst' { if ($node.CleanBlock) { 'a clean block' } }
    }
    if ($syntax) { "line $($node.Extent.StartLineNumber): Windows PowerShell 5.1 lacks $syntax" }
}
"""


def path():
    """The program itself: its wrapper in bin fails on a PATH without dirname."""
    return installed("pwsh") / "powershell" / "pwsh"


def environment(home):
    """All the variables pwsh needs, with telemetry and the update check off."""
    return {
        "PATH": SYSTEM_PATH,
        "LANG": "C.UTF-8",
        "HOME": str(home),
        "NO_COLOR": "1",
        "POWERSHELL_TELEMETRY_OPTOUT": "1",
        "POWERSHELL_UPDATECHECK": "Off",
    }


def run(arguments, home, env=None, cwd=None, timeout=60):
    """Runs pwsh with no profile and no prompts, and returns a CompletedProcess."""
    command = [path(), "-NoProfile", "-NonInteractive", *arguments]
    return Process(command, {**environment(home), **(env or {})}, cwd=cwd or home).wait(timeout)


def syntax_problems(script):
    """One line for each parse error in a .ps1 file, and for each use of syntax that 5.1 lacks."""
    with tempfile.TemporaryDirectory() as home:
        result = run(["-Command", FIND_PROBLEMS], home, {"SCRIPT": Path(script).absolute()})
    return checked(result).stdout.splitlines()
