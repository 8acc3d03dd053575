"""Applies one manifest to one running sandbox."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, replace

from sandyard.errors import AlreadyExists, DataLoss, GuestError, SandyardError
from sandyard.v1.workspace_pb2 import Manifest, ManifestEntry
from sandyard_server import checks
from sandyard_server.providers.connection import Attributes
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.sandboxes.features import Live
from sandyard_server.workspace import names, tar
from sandyard_server.workspace.manifest import git
from sandyard_server.workspace.manifest.accounts import GROUP, PASSWD, Accounts
from sandyard_server.workspace.manifest.records import Record, Records
from sandyard_server.workspace.manifest.sources import Sources
from sandyard_server.workspace.manifest.transaction import STAGE_PREFIX, Plan, Transaction
from sandyard_server.workspace.manifest.validation import MAX_EPHEMERAL_PATHS
from sandyard_server.workspace.staging import StagedArchives

#: New ephemeral variables go under the key that is not in use, so that one write of the record commits all.
_MEMORY_KEYS = ("manifest-env-a", "manifest-env-b")


@dataclass(frozen=True)
class Applier:
    records: Records
    repositories: git.Repositories
    staged: StagedArchives
    limits: tar.TreeLimits

    async def apply(self, live: Live, manifest: Manifest) -> dict[str, str]:
        """Returns the commits of the git entries. Calls for one sandbox must not overlap."""
        before = await self.settle(live)
        after, ephemeral_env = _merged(before, await _recall(live, before), manifest)
        transaction = Transaction(live.connection, Plan())
        sandbox_id, commits = live.sandbox.id, dict[str, str]()
        changes_files = bool(manifest.entries or manifest.users or manifest.groups)
        passing = {transaction.plan.stage}
        if any(entry.ephemeral for entry in manifest.entries):
            # The latest such stage stays listed, so that a snapshot which outlasts this call notices it.
            stages = {path for path in live.unsaved_paths if path.startswith(STAGE_PREFIX)}
            live.unsaved_paths -= stages - {*before.ephemeral_paths}
            passing.clear()
        live.unsaved_paths |= {transaction.plan.stage, *after.ephemeral_paths}
        try:
            if changes_files:
                await self.records.put(sandbox_id, replace(before, plan=transaction.plan))
                commits = await self._prepare(live, manifest, transaction)
                await self.records.put(sandbox_id, replace(before, plan=transaction.plan))
                await transaction.carry_out()
            if after.memory_key != before.memory_key:
                value = Manifest(ephemeral_env=ephemeral_env).SerializeToString()
                await live.connection.remember(after.memory_key, value)
            leftover = Plan(transaction.plan.stage) if manifest.entries else None
            await self.records.put(sandbox_id, replace(after, plan=leftover))
        except BaseException as error:
            try:
                await self.settle(live)
            except SandyardError as failure:
                if isinstance(error, SandyardError) and not isinstance(error, GuestError):
                    raise DataLoss(
                        f"the manifest failed ({error}), and is not yet undone: {failure}"
                    ) from error
            else:
                live.unsaved_paths -= {*passing, *after.ephemeral_paths} - {*before.ephemeral_paths}
            raise
        live.env |= after.env | ephemeral_env
        live.unsaved_paths -= {*before.ephemeral_paths} - {*after.ephemeral_paths}
        # It is in force. What is left to tidy can wait for the next manifest or start.
        with suppress(SandyardError):
            if before.memory_key not in ("", after.memory_key):
                await live.connection.remember(before.memory_key, b"")
            await self.settle(live)
            live.unsaved_paths -= passing
        return commits

    async def settle(self, live: Live) -> Record:
        """Undoes a change that did not finish."""
        record = await self.records.get(live.sandbox.id)
        if record.plan is not None:
            transaction = Transaction(live.connection, record.plan)
            await transaction.undo()
            await self.records.put(live.sandbox.id, replace(record, plan=Plan(record.plan.stage)))
            await transaction.discard_stage()
            await self.records.put(live.sandbox.id, record := replace(record, plan=None))
        return record

    async def restore(self, live: Live) -> None:
        """Brings back what earlier manifests gave the sandbox."""
        record = await self.records.get(live.sandbox.id)
        live.env |= record.env | await _recall(live, record)
        live.unsaved_paths |= {*record.ephemeral_paths, *([record.plan.stage] if record.plan else [])}

    async def _prepare(self, live: Live, manifest: Manifest, transaction: Transaction) -> dict[str, str]:
        entries = {f"manifest.entries[{index}]": entry for index, entry in enumerate(manifest.entries)}
        accounts = Accounts("", "")
        if manifest.users or manifest.groups or live.user or any(entry.owner for entry in manifest.entries):
            texts = {path: await transaction.read_text(path) for path in (PASSWD, GROUP)}
            accounts = Accounts(texts[PASSWD] or "", texts[GROUP] or "")
            accounts.add(manifest)
            await transaction.plan_accounts(texts, accounts)
        wanted = _attributes(entries, accounts)
        checkouts, commits = {}, {}
        async with AsyncExitStack() as stack:
            for field, entry in list(entries.items()):
                if entry.HasField("git"):
                    fetched = self.repositories.fetched(live.sandbox.tenant, f"{field}.git", entry.git)
                    checkout = checkouts[field] = await stack.enter_async_context(fetched)
                    commits[entry.path] = checkout.commit
                    if await _is_checked_out(transaction, field, entry, checkout.commit):
                        del entries[field]
            if entries:
                sources = Sources(live.sandbox.tenant, self.staged, self.limits)
                async with aclosing(sources.members(entries, checkouts, accounts, live.user)) as members:
                    await transaction.stage(members, wanted)
        return commits


async def _recall(live: Live, record: Record) -> dict[str, str]:
    value = await live.connection.recall(record.memory_key) if record.memory_key else None
    return dict(Manifest.FromString(value or b"").ephemeral_env)


def _merged(
    before: Record, remembered: Mapping[str, str], manifest: Manifest
) -> tuple[Record, dict[str, str]]:
    env = before.env | dict(manifest.env)
    ephemeral_env = {name: value for name, value in remembered.items() if name not in manifest.env}
    ephemeral_env |= manifest.ephemeral_env
    checks.environment("manifest.env (with earlier manifests')", env | ephemeral_env)
    checks.environment("manifest.env (with earlier manifests')", env)
    paths = set(before.ephemeral_paths)
    for entry in manifest.entries:
        if entry.ephemeral:
            paths.add(_final(entry))
        elif entry.WhichOneof("source") in ("text", "data", "symlink") or entry.archive.single_file:
            paths.discard(_final(entry))
    checks.count("manifest.entries (with earlier manifests')", paths, MAX_EPHEMERAL_PATHS, "ephemeral paths")
    key = (
        before.memory_key
        if ephemeral_env == remembered
        else _MEMORY_KEYS[before.memory_key == _MEMORY_KEYS[0]]
    )
    return Record(env, sorted(paths), key), ephemeral_env


def _attributes(entries: Mapping[str, ManifestEntry], accounts: Accounts) -> dict[bytes, Attributes]:
    """What entries state outright. A folder that exists keeps the rest."""
    return {
        entry.path.encode(): Attributes(
            entry.mode if entry.HasField("mode") else None,
            "{}:{}".format(*accounts.ids(f"{field}.owner", entry.owner)) if entry.owner else None,
        )
        for field, entry in entries.items()
        if entry.owner or entry.HasField("mode")
    }


async def _is_checked_out(transaction: Transaction, field: str, entry: ManifestEntry, commit: str) -> bool:
    """Merging one `.git` into another would ruin both, and replacing it would lose the sandbox's commits."""
    if entry.git.subpath or not await transaction.exists(f"{_final(entry)}/.git".encode()):
        return False
    if await transaction.read_text(f"{_final(entry)}/{git.MARKER}") != commit:
        raise AlreadyExists(f"{field}: {_final(entry)} holds another checkout; remove it first", field=field)
    return True


def _final(entry: ManifestEntry) -> str:
    return names.join(WORKSPACE.encode(), entry.path.encode()).decode()
