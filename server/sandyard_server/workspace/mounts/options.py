"""Callers' values in an operator's templates: Docker volumes' options and mount commands' arguments."""

import hashlib
import re
from collections.abc import Mapping

from sandyard.errors import InvalidArgument, PermissionDenied
from sandyard.v1.workspace_pb2 import Mount
from sandyard_server import checks
from sandyard_server.providers.provider import Volume
from sandyard_server.workspace.settings import PLACEHOLDER, VolumeDriver, WorkspaceSettings


def check_value(field: str, value: str, limit: int = 1024) -> None:
    """Mount programs join options with commas, and config files with newlines."""
    checks.text(field, value, limit)
    if re.search(r"[\x00-\x1f\x7f,]", value):
        raise InvalidArgument.at(field, "must hold no comma, newline or other control character")


def check_options(field: str, options: Mapping[str, str], patterns: Mapping[str, re.Pattern[str]]) -> None:
    checks.count(field, options, 32)
    for key, value in sorted(options.items()):
        check_value(f"{field} (a key)", key, 128)
        where = f"{field}[{key}]"
        check_value(where, value)
        if value.startswith("-"):
            raise InvalidArgument.at(where, "must not start with '-'")
        if key not in patterns:
            allowed = ", ".join(patterns) or "none"
            raise PermissionDenied(f"{where}: the operator allows these options: {allowed}", field=where)
        if not patterns[key].fullmatch(value):
            raise PermissionDenied(
                f"{where}: the operator requires it to match {patterns[key].pattern}", field=where
            )


def filled(template: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values[match[1]], template)


def volume(field: str, mount: Mount, tenant: str, server_id: str, settings: WorkspaceSettings) -> Volume:
    """Driver options can name any path of the Docker host, so only the operator can allow them."""
    source = mount.volume
    checks.name(f"{field}.name", source.name)
    check_value(f"{field}.driver", source.driver, 256)
    driver = source.driver or "local"
    offer = settings.volume_drivers.get(driver, VolumeDriver() if driver == "local" else None)
    if offer is None or not offer.is_for(tenant):
        raise PermissionDenied(
            f"{field}.driver: {driver} is not offered under [workspace.volume_drivers]",
            field=f"{field}.driver",
        )
    check_options(f"{field}.options", source.options, offer.options)
    used = {name for template in offer.fixed.values() for name in PLACEHOLDER.findall(template)}
    if missing := used - set(source.options):
        raise InvalidArgument.at(f"{field}.options", f"needs `{min(missing)}`")
    options = {key: value for key, value in source.options.items() if key not in used}
    options |= {key: filled(template, source.options) for key, template in offer.fixed.items()}
    name = f"sandyard-{server_id}-{tenant_key(tenant)}-{source.name}"
    return Volume(name, mount.path, mount.read_only, source.driver, options)


def tenant_key(tenant: str) -> str:
    """Of fixed length, so that no tenant and name can spell another's."""
    return hashlib.sha256(tenant.encode()).hexdigest()[:16]
