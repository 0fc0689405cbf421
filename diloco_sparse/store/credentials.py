"""Finds a cloud's credentials in the places where its own tools look and obstore does not."""

import os
from datetime import timedelta
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

_REFRESH = timedelta(minutes=9)
"""boto3 hands out a temporary key until it has ten minutes left."""
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}
"""obstore's names for the fields of Azure's connection string."""


def discover(url: str) -> dict[str, Any]:
    """Keywords for `from_url`, unless obstore's own variables say which account to use."""
    parts = urlsplit(url)
    if parts.scheme in ("s3", "s3a") and find_spec("boto3"):
        return _from_aws_profile()
    names_its_account = "@" in parts.netloc
    if parts.scheme in ("az", "azure", "abfs", "abfss") and not names_its_account:
        return _from_azure_variables()
    return {}


def _from_aws_profile() -> dict[str, Any]:
    """What `~/.aws` says for the current profile: keys, SSO, a role, the region, the endpoint."""
    unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    if unsigned or _is_set("AWS_ACCESS_KEY_ID"):
        return {}
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    found: dict[str, Any] = {}
    try:
        profile = (session := Session()).get_scoped_config()
        if "region" in profile and not _is_set("AWS_REGION", "AWS_DEFAULT_REGION"):
            found["region"] = profile["region"]
        if "endpoint_url" in profile and not _is_set("AWS_ENDPOINT", "AWS_ENDPOINT_URL"):
            found["endpoint"] = profile["endpoint_url"]
        if profile and session.get_credentials():
            found["credential_provider"] = Boto3CredentialProvider(session, ttl=_REFRESH)
    except (BotoCoreError, ValueError) as error:
        raise ValueError(f"the AWS profile cannot be used: {error}") from None
    return found


def _from_azure_variables() -> dict[str, Any]:
    """What the variables of the `az` command say."""
    if _is_set("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_USE_EMULATOR"):
        return {}
    if text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        return _from_connection_string(text)
    variables = {"account_name": "AZURE_STORAGE_ACCOUNT", "account_key": "AZURE_STORAGE_KEY"}
    return {key: os.environ[name] for key, name in variables.items() if _is_set(name)}


def _from_connection_string(text: str) -> dict[str, Any]:
    pairs = (field.partition("=") for field in text.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    found = {key: fields[name] for name, key in _CONNECTION_STRING.items() if name in fields}
    if "accountname" in fields and "endpointsuffix" in fields:
        host = f"{fields['accountname']}.blob.{fields['endpointsuffix']}"
        found.setdefault("endpoint", f"https://{host}")
    if "endpoint" in found:  # With a shared access signature, only this names the account.
        found.setdefault("account_name", urlsplit(found["endpoint"]).netloc.partition(".")[0])
    return found


def _is_set(*variables: str) -> bool:
    return any(map(os.environ.get, variables))
