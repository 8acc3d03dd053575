"""The one-call form of a command: buffered, capped, and in a throw-away sandbox if asked."""

import contextlib
from contextlib import aclosing

from sandyard.errors import FailedPrecondition, GuestError, SandyardError
from sandyard.v1.process_pb2 import OUTPUT_STREAM_STDOUT
from sandyard.v1.sandbox_pb2 import SANDBOX_STATE_DELETED, SANDBOX_STATE_DELETING
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest, RunRequest, RunResponse
from sandyard_server import checks
from sandyard_server.caller import Caller
from sandyard_server.providers.connection import Reading
from sandyard_server.sandboxes import starts
from sandyard_server.sandboxes.commands import check_start
from sandyard_server.sandboxes.service import Sandboxes

#: Two streams of this size fit into a reply that default clients accept.
_MAX_OUTPUT = 2_000_000
#: A throw-away sandbox that a killed server left goes after being idle this long.
_ORPHAN_IDLE_SECONDS = 60


async def run(sandboxes: Sandboxes, caller: Caller, request: RunRequest) -> RunResponse:
    process_id = check_start(request)
    checks.between("max_output_bytes", request.max_output_bytes, 0, _MAX_OUTPUT)
    if request.WhichOneof("target") == "sandbox":
        return await _collect(sandboxes, caller, request.sandbox, process_id, request)

    create = CreateSandboxRequest(spec=request.spec, request_id=process_id)
    if not create.spec.HasField("idle_timeout"):
        create.spec.idle_timeout.seconds = _ORPHAN_IDLE_SECONDS
    needed = request.command.timeout.seconds + _ORPHAN_IDLE_SECONDS
    if not create.spec.HasField("ttl") and needed > sandboxes.settings.default_ttl_seconds:
        create.spec.ttl.seconds = int(min(needed, sandboxes.settings.max_ttl_seconds))
    sandbox = await sandboxes.create(caller, create)
    if sandbox.state in (SANDBOX_STATE_DELETING, SANDBOX_STATE_DELETED):
        raise FailedPrecondition(
            f"process_id: `{process_id}` has run before, and its result is no longer known"
        )
    try:
        return await _collect(sandboxes, caller, sandbox.id, process_id, request)
    finally:
        # The result matters more than a failed delete, which the reconciler finishes.
        with contextlib.suppress(SandyardError):
            await sandboxes.delete(caller, sandbox.id)


async def _collect(
    sandboxes: Sandboxes, caller: Caller, reference: str, process_id: str, request: RunRequest
) -> RunResponse:
    cap = request.max_output_bytes if request.HasField("max_output_bytes") else checks.MIB
    stdout, stderr = bytearray(), bytearray()
    async with sandboxes.use(caller, reference, request.generation) as live:
        start = starts.plan(live, process_id, request.command, request.stdin)
        async with aclosing(live.connection.exec(start, Reading())) as events:
            async for event in events:
                if event.HasField("output"):
                    output = event.output
                    kept = stdout if output.stream == OUTPUT_STREAM_STDOUT else stderr
                    # Nothing after a gap is kept, so the reply always holds the true start.
                    if output.offset == len(kept) < cap:
                        kept += output.data[: cap - len(kept)]
                elif event.HasField("result"):
                    return RunResponse(
                        result=event.result,
                        stdout=bytes(stdout),
                        stderr=bytes(stderr),
                        stdout_dropped=max(event.result.stdout_size - len(stdout), 0),
                        stderr_dropped=max(event.result.stderr_size - len(stderr), 0),
                        sandbox_id=live.sandbox.id,
                        process_id=process_id,
                    )
        raise GuestError("the command's stream ended without a result")
