"""What each kind of object store takes, and how to say it to rclone."""

import json
import re
from collections.abc import Mapping

from sandyard.errors import FailedPrecondition, InvalidArgument
from sandyard.v1.workspace_pb2 import (
    BUCKET_KIND_AZURE_BLOB,
    BUCKET_KIND_BOX,
    BUCKET_KIND_GCS,
    BUCKET_KIND_R2,
    BUCKET_KIND_S3,
    BucketKind,
    BucketSource,
)
from sandyard_server import checks
from sandyard_server.secrets.catalog import check_name as check_secret_name
from sandyard_server.workspace import names
from sandyard_server.workspace.mounts.options import check_value
from sandyard_server.workspace.remotes import Remote, parse_url

_PAIR = {"access_key_id", "secret_access_key"}
#: The sets of credentials that each kind accepts.
_CREDENTIALS: dict[int, list[set[str]]] = {
    BUCKET_KIND_S3: [set(), _PAIR, _PAIR | {"session_token"}],
    BUCKET_KIND_R2: [_PAIR, _PAIR | {"session_token"}],
    BUCKET_KIND_GCS: [set(), {"service_account"}, {"access_token"}, _PAIR],
    BUCKET_KIND_AZURE_BLOB: [set(), {"account_key"}, {"sas_token"}],
    BUCKET_KIND_BOX: [{"access_token"}],
}
_FIELDS = {
    "endpoint": (BUCKET_KIND_S3, BUCKET_KIND_R2, BUCKET_KIND_GCS, BUCKET_KIND_AZURE_BLOB),
    "region": (BUCKET_KIND_S3,),
    "account": (BUCKET_KIND_R2, BUCKET_KIND_AZURE_BLOB),
}


def check(field: str, bucket: BucketSource) -> None:
    """Also makes `prefix` and `endpoint` canonical."""
    checks.enum(f"{field}.kind", bucket.kind, BucketKind)
    if not bucket.kind:
        raise InvalidArgument.at(f"{field}.kind", "is required")
    for name in ("name", "prefix", "endpoint", "region", "account"):
        check_value(f"{field}.{name}", getattr(bucket, name))
        if getattr(bucket, name) and bucket.kind not in _FIELDS.get(name, [bucket.kind]):
            raise InvalidArgument.at(f"{field}.{name}", f"does not apply to {BucketKind.Name(bucket.kind)}")
    if bucket.name or bucket.kind != BUCKET_KIND_BOX:
        checks.name(f"{field}.name", bucket.name, 255)
    prefix = names.relative(f"{field}.prefix", bucket.prefix.strip("/") or ".").decode()
    bucket.prefix = "" if prefix == "." else prefix
    if bucket.endpoint:
        bucket.endpoint = parse_url(f"{field}.endpoint", bucket.endpoint)[1].rstrip("/")
    for name in ("region", "account"):
        if not re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_-]{0,62})?", getattr(bucket, name)):
            raise InvalidArgument.at(f"{field}.{name}", "must be at most 63 letters, digits, '_' and '-'")
    needs_account = bucket.kind == BUCKET_KIND_AZURE_BLOB or (
        bucket.kind == BUCKET_KIND_R2 and not bucket.endpoint
    )
    if needs_account and not bucket.account:
        raise InvalidArgument.at(f"{field}.account", "is required")
    _check_credentials(f"{field}.credentials", bucket)


def _check_credentials(field: str, bucket: BucketSource) -> None:
    given, accepted = set(bucket.credentials), _CREDENTIALS[bucket.kind]
    if given not in accepted:
        for complete in accepted:
            if given and given < complete:
                raise InvalidArgument.at(
                    field,
                    f"has {' and '.join(sorted(given))} but not {' and '.join(sorted(complete - given))}",
                )
        choices = "; ".join(" + ".join(sorted(choice)) or "none" for choice in accepted)
        raise InvalidArgument.at(field, f"must be one of: {choices}")
    for key, name in bucket.credentials.items():
        check_secret_name(f"{field}[{key}]", name)


def remotes(field: str, bucket: BucketSource) -> list[Remote]:
    """Where the credentials go."""
    if bucket.kind == BUCKET_KIND_BOX:
        return [Remote("api.box.com"), Remote("upload.box.com")]
    return [parse_url(f"{field}.endpoint", _endpoint(bucket))[0]]


def location(bucket: BucketSource) -> str:
    parts = [bucket.prefix] if bucket.kind == BUCKET_KIND_BOX else [bucket.name, bucket.prefix]
    return "bucket:" + "/".join(part for part in parts if part)


def rclone_config(field: str, bucket: BucketSource, credentials: Mapping[str, str]) -> str:
    values = dict(credentials)
    if "service_account" in values:
        values["service_account"] = _service_account(
            f"{field}.credentials[service_account]", values["service_account"]
        )
    for key, value in values.items():
        if re.search(r"[\x00-\x1f\x7f]", value):
            raise FailedPrecondition(
                f"{field}.credentials[{key}]: the secret holds a newline or other control character"
            )
    return "[bucket]\n" + "".join(
        f"{key} = {value}\n" for key, value in _options(bucket, values).items() if value
    )


def _options(bucket: BucketSource, credentials: dict[str, str]) -> dict[str, str]:
    endpoint = _endpoint(bucket)
    if bucket.kind == BUCKET_KIND_BOX:
        return {"type": "box", "root_folder_id": bucket.name, **credentials}
    if bucket.kind == BUCKET_KIND_AZURE_BLOB:
        options = {"type": "azureblob", "no_check_container": "true", "directory_markers": "true"}
        if "sas_token" in credentials:
            return options | {"sas_url": f"{endpoint}/{bucket.name}?{credentials['sas_token'].lstrip('?')}"}
        return options | {
            "account": bucket.account,
            "endpoint": endpoint,
            "key": credentials.get("account_key", ""),
        }
    options = {"no_check_bucket": "true", "directory_markers": "true"}
    if bucket.kind == BUCKET_KIND_GCS and "access_key_id" not in credentials:
        return options | {
            "type": "google cloud storage",
            "endpoint": f"{endpoint}/storage/v1/",
            "bucket_policy_only": "true",
            "anonymous": "" if credentials else "true",
            "service_account_credentials": credentials.get("service_account", ""),
            "access_token": credentials.get("access_token", ""),
        }
    providers = {BUCKET_KIND_R2: "Cloudflare", BUCKET_KIND_GCS: "GCS"}
    return options | {
        "type": "s3",
        "provider": providers.get(bucket.kind, "Other" if bucket.endpoint else "AWS"),
        "endpoint": endpoint,
        "region": bucket.region or ("auto" if bucket.kind in providers else "us-east-1"),
        **credentials,
    }


def _endpoint(bucket: BucketSource) -> str:
    region = bucket.region or "us-east-1"
    hosts = {
        BUCKET_KIND_S3: f"s3.{region}.amazonaws.com" + (".cn" if region.startswith("cn-") else ""),
        BUCKET_KIND_R2: f"{bucket.account}.r2.cloudflarestorage.com",
        BUCKET_KIND_GCS: "storage.googleapis.com",
        BUCKET_KIND_AZURE_BLOB: f"{bucket.account}.blob.core.windows.net",
        BUCKET_KIND_BOX: "api.box.com",
    }
    return bucket.endpoint or f"https://{hosts[bucket.kind]}"


def _service_account(field: str, text: str) -> str:
    """Google's other kinds of credential file can name files and programs of the host."""
    try:
        key = json.loads(text)
    except (ValueError, RecursionError):
        key = None
    if not isinstance(key, dict) or key.get("type") != "service_account":
        raise FailedPrecondition(f"{field}: the secret is not the JSON key of a service account")
    return json.dumps(key)
