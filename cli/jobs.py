"""Commands about jobs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..model.errors import PoolformError
from . import common, jobs_text
from .common import File, Json, StackName, Yes, print_json, say

if TYPE_CHECKING:
    from ..api import Stack

app = typer.Typer()

Ids = Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="Job ids.")]
Named = Annotated[str | None, typer.Option("--name", "-n", help="The jobs of this name.")]
InPool = Annotated[str | None, typer.Option("--pool", "-p", help="The jobs of this pool.")]


class JobEnded(Exception):
    """Ends `run` with the job's own exit code."""

    def __init__(self, code: int) -> None:
        self.code = code


def open_stack(file: Path | None, stack: str | None) -> "Stack":
    from ..api.standalone import spec_of_jobs

    return common.open_stack(spec_of_jobs(file), stack)


def _print_log(stack: "Stack", source: int | str, follow: bool, tail: int | None = None) -> None:
    for piece in stack.logs(source, follow=follow, tail=tail):
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()


def _split(words: list[str]) -> tuple[Path | None, str | list[str] | None]:
    """The job file, and what followed "--", which the parser has dropped."""
    count = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    before, command = words[: len(words) - count], words[len(words) - count :]
    if len(before) > 1 or (before and not Path(before[0]).exists() and not before[0].endswith((".yaml", ".yml"))):
        raise PoolformError(f'"{" ".join(before)}" is not a job file. Put "--" before a command: poolform run -- CMD')
    return Path(before[0]) if before else None, command[0] if len(command) == 1 else command or None


@app.command()
def run(
    words: Annotated[list[str] | None, typer.Argument(metavar="[JOBFILE] [-- CMD...]")] = None,
    pool: Annotated[str | None, typer.Option("--pool", "-p", help="The pool to run on.")] = None,
    infra: Annotated[str | None, typer.Option(help="Run on a worker of its own there.")] = None,
    name: Annotated[str | None, typer.Option("--name", "-n", help="A label for the job.")] = None,
    priority: Annotated[int | None, typer.Option(help="-1000 to 1000. Larger goes first.")] = None,
    cpus: Annotated[str | None, typer.Option(help="On each node: 2, 0.5 or 500m.")] = None,
    memory: Annotated[str | None, typer.Option(help="On each node: 16Gi.")] = None,
    gpus: Annotated[str | None, typer.Option(help="On each node: 2, H100, H100:2 or L4:0.5.")] = None,
    num_nodes: Annotated[int | None, typer.Option(help="How many nodes run it together.")] = None,
    workdir: Annotated[str | None, typer.Option(help="A folder to upload and run in.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="A variable.")] = None,
    env_file: Annotated[list[Path] | None, typer.Option(help="A file of NAME=VALUE lines.")] = None,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An exported variable, kept encrypted.")
    ] = None,
    secret_file: Annotated[list[Path] | None, typer.Option(help="An env file of secrets.")] = None,
    num_jobs: Annotated[int, typer.Option(help="Submit this many, each with its own rank.")] = 1,
    after: Annotated[list[int] | None, typer.Option(metavar="ID", help="Start once this job has succeeded.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="The limit of each attempt: 90m.")] = None,
    max_restarts: Annotated[int | None, typer.Option(help="Run again this often after a non-zero exit.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check it and say where it would run.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the ids and return.")] = False,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Submit a job, follow its log, and exit with its code."""
    from ..api import Stack
    from ..api.standalone import spec_to_run_in
    from ..model.job_file import read_assignments, read_env_file

    job_file, command = _split(words or [])
    envs = {key: value for path in env_file or () for key, value in read_env_file(path).items()}
    envs |= read_assignments("--env", env or [])
    secrets = {key: value for path in secret_file or () for key, value in read_env_file(path).items()}
    secrets |= read_assignments("--secret", secret or [])
    with spec_to_run_in(file, job_file, infra, pool, dry_run) as spec:
        target = Stack(spec, stack, progress=print if dry_run else say)
        ids = target.submit(
            command,
            file=job_file,
            pool=pool,
            infra=infra,
            name=name,
            priority=priority,
            cpus=cpus,
            memory=memory,
            gpus=gpus,
            num_nodes=num_nodes,
            workdir=workdir,
            envs=envs,
            secrets=secrets,
            num_jobs=num_jobs,
            after=after or (),
            timeout=timeout,
            max_restarts=max_restarts,
            dry_run=dry_run,
        )
    if detach or dry_run:
        sys.stdout.writelines(f"{id}\n" for id in ids)
        return
    try:
        raise JobEnded(max(_follow(target, id) for id in ids))
    except KeyboardInterrupt:
        say(f'\nThe job goes on. See "poolform logs {ids[0]} --follow" and "poolform cancel {ids[0]}".')
        raise


def _follow(stack: "Stack", id: int) -> int:
    say(f"Job {id} submitted.")
    _print_log(stack, id, follow=True)
    (job,) = stack.jobs(id)
    say(jobs_text.outcome(job))
    return 0 if job.status == "SUCCEEDED" else job.exit_code or 1


@app.command()
def jobs(
    ids: Ids = None,
    pool: InPool = None,
    name: Named = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Not only the last 50 that have ended.")] = False,
    as_json: Json = False,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Show the queue, or every attempt and event of the jobs named."""
    target = open_stack(file, stack)
    found = target.jobs(ids or (), name=name, pool=pool, all=everything)
    if as_json:
        print_json([vars(job) | {"history": target.history(job.id)} for job in found] if ids else found)
    elif not found:
        say("There are no jobs. Try: poolform run -- echo hello")
    else:
        jobs_text.print_jobs(found)
        for job in found if ids else ():
            jobs_text.print_history(job, target.history(job.id))


@app.command()
def logs(
    source: Annotated[str, typer.Argument(metavar="ID|WORKER", help="A job, or a worker for its set-up.")],
    follow: Annotated[bool, typer.Option("--follow", help="Go on until it has ended.")] = False,
    tail: Annotated[int | None, typer.Option(metavar="N", help="Start from the last N lines.")] = None,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Print a job's output, or a worker's set-up."""
    _print_log(open_stack(file, stack), int(source) if source.isascii() and source.isdigit() else source, follow, tail)


@app.command()
def wait(
    ids: Ids = None,
    name: Named = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="Give up after this long.")] = None,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Wait for jobs, by default all that are unfinished. Exit 1 unless all succeeded."""
    ended = open_stack(file, stack).wait(ids or (), name=name, timeout=timeout)
    for job in ended:
        print(common.printable(jobs_text.outcome(job)))
    raise typer.Exit(any(job.status != "SUCCEEDED" for job in ended) + 0)


@app.command()
def cancel(
    ids: Ids = None,
    name: Named = None,
    pool: InPool = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="All of your unfinished jobs.")] = False,
    all_users: Annotated[bool, typer.Option("--all-users", help="Other people's too.")] = False,
    yes: Yes = False,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Cancel jobs. Without ids it takes only your own."""

    def approve(chosen: list[int]) -> bool:
        return yes or bool(ids) or not sys.stdin.isatty() or common.ask(f"Cancel {len(chosen)} job(s)?")

    target = open_stack(file, stack)
    cancelled = target.cancel(ids or (), name=name, pool=pool, all=everything, all_users=all_users, approve=approve)
    print(f"Cancelled job {', '.join(map(str, cancelled))}." if cancelled else "No such job is unfinished.")


@app.command(context_settings={"ignore_unknown_options": True})
def priority(
    id: Annotated[int, typer.Argument(help="The job.")],
    priority: Annotated[int, typer.Argument(metavar="N", help="-1000 to 1000. Larger goes first.")],
    file: File = None,
    stack: StackName = None,
) -> None:
    """Change a job's place in the queue."""
    open_stack(file, stack).set_priority(id, priority)
    print(f"Job {id} has priority {priority}.")


@app.command()
def retry(
    ids: Ids = None,
    name: Named = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed.")] = False,
    file: File = None,
    stack: StackName = None,
) -> None:
    """Submit ended jobs again, with the same ranks. Print the new ids."""
    new = open_stack(file, stack).retry(ids or (), name=name, failed=failed)
    sys.stdout.writelines(f"{id}\n" for id in new.values())
    if not new:
        say("There is nothing to retry.")
