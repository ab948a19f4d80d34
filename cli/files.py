"""Commands about files and this machine."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..model.errors import InvalidFile, Problem
from .common import File, StackName, examples, open_context, paint, printable, say

app = typer.Typer()


@app.command(epilog=examples("poolform init"))
def init(file: File = None, stack: StackName = None) -> None:
    """Write a starter spec."""
    from ..api import checking

    path = file or Path(os.environ.get("POOLFORM_FILE") or "poolform.yaml")
    checking.init(path)
    print(f"Wrote {path}.")
    say("Next: poolform plan, poolform apply, poolform run -- echo hello")


@app.command(epilog=examples("poolform validate", "poolform validate poolform.yaml job.yaml"))
def validate(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE", help="Specs or job files. Default: the spec.")
    ] = None,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Check specs and job files, without a network."""
    from ..api import checking

    problems: list[Problem] = []
    for path in files or [None]:
        context = open_context(path or file, stack)
        try:
            print(f"{context.file}: {checking.validate(context.file, context.stack, is_spec=not files and not file)}")
        except InvalidFile as error:
            problems += error.problems
    if problems:
        raise InvalidFile(problems)


@app.command("import", epilog=examples("poolform import pool.yaml volume.yaml --infra kubernetes"))
def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="SkyPilot's pool and volume files.")],
    infra: Annotated[
        str | None, typer.Option(metavar="INFRA", help="Where the pools run, whatever their files say.")
    ] = None,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Print SkyPilot pool and volume files as entries of a spec."""
    from ..api import checking

    text, notices = checking.import_files(files, infra)
    for notice in notices:
        say(notice)
    print(text, end="")


@app.command(epilog=examples("poolform schema > poolform.schema.json"))
def schema(
    job: Annotated[bool, typer.Option("--job", help="Of a job file instead.")] = False,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Print the JSON Schema of the spec, for editors."""
    import json

    from ..api import checking

    print(json.dumps(checking.schema(job), indent=2))


@app.command(epilog=examples("poolform doctor --stack prod"))
def doctor(file: File = None, stack: StackName = None) -> None:
    """Check the engine, the state and each infra's credentials."""
    from ..api import checking

    sound = True
    for finding in checking.doctor(file, stack):
        mark = paint("ok  ", "green") if finding.ok else paint("FAIL", "red")
        print(mark, printable(finding.message, keep_lines=True), flush=True)
        sound &= finding.ok
    raise typer.Exit(0 if sound else 1)


@app.command(epilog=examples("poolform env --stack prod"))
def env(file: File = None, stack: StackName = None) -> None:
    """Print the variables that point plain pulumi at this stack."""
    from ..api import checking

    variables = checking.pulumi_environment(open_context(file, stack))
    if "PULUMI_CONFIG_PASSPHRASE_FILE" in variables:
        print("unset PULUMI_CONFIG_PASSPHRASE")
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
