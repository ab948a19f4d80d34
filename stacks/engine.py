"""Drives the Pulumi engine through the Automation API, with one spawn for each operation and our plugin attached."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pulumi import automation, log
from pulumi.automation import _server, errors
from pulumi.automation._stack import StackInitMode
from pulumi.runtime import resource, settings
from pulumi.runtime.proto import source_pb2
from pulumi.runtime.stack import run_in_stack
from semver import VersionInfo

from ..components.base import DISPLAYED
from ..model.errors import PoolformError
from ..model.faults import CloudError
from ..provider import server
from .backend import Backend, Superseded
from .binary import engine
from .intent import Desire
from .plan import ACTIONS, Preview, Step
from .program import declare
from .state import INTENT, RECEIPT_TYPE, State, key_of

# gRPC shares connections by address, so an engine that got the port of a dead one would be taken for dead too.
_CHANNEL_OPTIONS = [*vars(settings)["_GRPC_CHANNEL_OPTIONS"], ("grpc.use_local_subchannel_pool", 1)]
_unfinished_programs: set[asyncio.Task[Any] | None] = set()


class Command(automation.PulumiCommand):
    """Runs the engine in a session of its own, so that it gets one interrupt for each that is meant for it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        binary = engine()
        self.command, self.version = binary.path, VersionInfo(*binary.version)
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def run(
        self, args: list[str], cwd: str, additional_env: Mapping[str, str], on_output: Any = None, on_error: Any = None
    ) -> automation.CommandResult:
        # Files, not pipes: the engine must be able to finish its steps if this process is killed.
        out, err = Path(cwd, "stdout"), Path(cwd, "stderr")
        with out.open("wb") as stdout, err.open("wb") as stderr:
            self._process = subprocess.Popen(
                [self.command, "--non-interactive", *args],
                cwd=cwd,
                env={**self._environment, **additional_env},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            code = self._process.wait()
        except KeyboardInterrupt:
            # Only a preview gets here. It has nothing to record, and if asked would wait for a cloud that hangs.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            _end_event_log(args)
            raise
        result = automation.CommandResult(out.read_text(), err.read_text(), code)
        if code:
            _end_event_log(args)
            raise errors.create_command_error(result)
        return result

    def interrupt(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGINT)


def _end_event_log(args: list[str]) -> None:
    """An engine that fails early leaves out the last event, for which the SDK would wait five seconds."""
    if "--event-log" in args and os.path.isfile(path := args[args.index("--event-log") + 1]):
        with open(path, "a") as log:
            log.write('{"sequence": 0, "timestamp": 0, "cancelEvent": {}}\n')


class _Workspace(automation.LocalWorkspace):
    def select_stack(self, stack_name: str) -> None:
        """Every command names its stack."""


class _Stack(automation.Stack):
    """After each operation the SDK spawns the engine again for outputs and history, which are of no use here."""

    def outputs(self) -> automation.OutputMap:
        return {}

    def info(self, show_secrets: bool = True) -> Any:
        return True


class Run:
    def __init__(self, stack: _Stack, command: Command) -> None:
        self.stack, self.command = stack, command
        self.preview = Preview()
        # The first error of each worker, volume or support. The key "" is the run as a whole.
        self.errors: dict[str, str] = {}

    def hear(self, event: automation.EngineEvent) -> None:
        if (diagnostic := event.diagnostic_event) and diagnostic.severity == "error":
            key = "" if "pulumi:pulumi:Stack::" in (diagnostic.urn or "") else key_of(diagnostic.urn or "")
            self.errors.setdefault(key, _uncoloured(diagnostic.message))
        elif event.res_outputs_event and (step := event.res_outputs_event.metadata).op.value == "refresh":
            self._refreshed(step)
        elif event.resource_pre_event:
            step = event.resource_pre_event.metadata
            if _is_real(step) and step.op.value in ACTIONS:
                name, inputs = step.urn.rpartition("::")[2], tuple(step.diffs or step.keys or ())
                self.preview.steps.append(Step(key_of(name), name, step.op.value, inputs))

    def _refreshed(self, step: automation.StepEventMetadata) -> None:
        if not _is_real(step):
            return
        key = key_of(step.urn)
        outputs = (step.new.outputs or {}) if step.new else {"drift": "it no longer exists"}
        if "drift" in outputs:
            self.preview.drift.setdefault(key, outputs["drift"])
        elif step.old and step.new and (step.old.outputs != outputs or step.old.inputs != step.new.inputs):
            self.preview.moved.add(key)
        if "repair" in outputs:
            self.preview.repairs[key] = outputs["repair"]
        if "warning" in outputs:
            self.warn(key, outputs["warning"])

    def warn(self, key: str, text: str) -> None:
        self.preview.warnings.append(f"{key.removeprefix('volume.')}: {text}")


def _is_real(step: automation.StepEventMetadata) -> bool:
    state = step.new or step.old
    bookkeeping = step.type == RECEIPT_TYPE or step.type.startswith("pulumi:") or key_of(step.urn) == INTENT
    return bool(state and state.custom) and not bookkeeping


def _uncoloured(message: str) -> str:
    return re.sub(r"<\{%.*?%\}>|\x1b\[[0-9;]*m", "", message).strip()


async def _run_held(program: Callable[[], Any]) -> None:
    """The SDK may abandon a program that failed. Collected as garbage in the middle of a later one, its clean-up would
    take that one's pending work, which would then end with resources undeclared."""
    _unfinished_programs.add(task := asyncio.current_task())
    try:
        await run_in_stack(program)
    finally:
        _unfinished_programs.discard(task)


@contextlib.contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Generator[None]:
    before = getattr(module, name, None)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


@contextlib.contextmanager
def session(backend: Backend, secrets_provider: Mapping[str, Any]) -> Generator[Run]:
    plugin, port = server.serve(lambda urn, text: run.warn(key_of(urn), text))
    try:
        with (
            # A program that failed leaves coroutines behind, which Python would report long after the real error.
            _replaced(sys, "unraisablehook", lambda _: None),
            _replaced(settings, "_GRPC_CHANNEL_OPTIONS", _CHANNEL_OPTIONS),
            _replaced(_server, "run_in_stack", _run_held),
            # The SDK stops the program to send several of these for each resource, and the engine drops them.
            _replaced(log, "debug", lambda *_, **__: None),
            # Where in our source each resource was declared: a fifth of the program's time, and of no use in the state.
            _replaced(resource, "_get_stack_trace", source_pb2.StackTrace),
            backend.workspace(secrets_provider) as folder,
        ):
            attached = ",".join(filter(None, (f"poolform:{port}", os.environ.get("PULUMI_DEBUG_PROVIDERS"))))
            command = Command(backend.environment | {"PULUMI_DEBUG_PROVIDERS": attached})
            workspace = _Workspace(work_dir=str(folder), pulumi_command=command)
            run = Run(_Stack(backend.project.stack, workspace, StackInitMode.SELECT), command)
            yield run
    finally:
        plugin.stop(0)


def preview(backend: Backend, state: State, desire: Desire, refresh: bool, tries: int = 2) -> Preview:
    """What the engine would do to get from the state to `desire`. Writes nothing, and takes no lock."""
    with contextlib.ExitStack() as cleanup:
        stage = backend if state.exists else cleanup.enter_context(backend.rehearsal())
        run = cleanup.enter_context(session(stage, state.secrets_provider))
        try:
            run.stack.preview(
                program=_program(desire, state.version), refresh=refresh, parallel=server.PARALLEL, on_event=run.hear
            )
        except automation.CommandError as error:
            if not run.errors:
                raise stage.explain(str(error).rpartition("stderr:")[2]) from None
            if INTENT in run.errors:
                raise Superseded from None
            causes = [f"{key}: {CloudError.untagged(text)}" for key, text in run.errors.items() if key]
            if not causes and "monitor has terminated" in run.errors[""] and tries > 1:
                # The program lost its connection to the engine, and nothing else went wrong.
                return preview(backend, state, desire, refresh, tries - 1)
            raise PoolformError("\n".join(["The plan failed.", *(causes or run.errors.values())])) from None
        return run.preview


def up(
    run: Run, desire: Desire, based_on: str | None, keys: Sequence[str] | None, omitted: Sequence[str], refresh: bool
) -> None:
    """`keys` limits it to those workers and volumes, and what they share. Raises CommandError."""
    names = None if keys is None else [INTENT, "support.*", *keys]
    run.stack.up(
        program=_program(desire, based_on, omitted),
        target=None if names is None else [f"**::{name}{child}" for name in names for child in ("", "/**")],
        refresh=refresh,
        continue_on_error=True,
        parallel=server.PARALLEL,
        on_event=run.hear,
    )


def _program(desire: Desire, based_on: str | None, omitted: Sequence[str] = ()) -> Callable[[], Any]:
    async def program() -> None:
        # The engine would also refuse the outputs of a component that it skipped, which would cost that its offer.
        DISPLAYED.set(False)
        await declare(desire, based_on, set(omitted))

    return program
