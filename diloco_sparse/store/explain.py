"""Turns obstore's errors into one line that says what to set, and that holds no secret."""

import os
import re
from collections.abc import Mapping
from typing import Any

from obstore import exceptions

_REMEDIES = {
    r"S3 error.*builder error": "The endpoint is plain HTTP: set AWS_ALLOW_HTTP=true",
    r"Azure error.*builder error": "The endpoint is plain HTTP: set AZURE_ALLOW_HTTP=true",
    r"GCS error.*builder error": "The endpoint is plain HTTP: set GOOGLE_ALLOW_HTTP=true",
    r"InvalidUri|RelativeUrl": "The endpoint must be a URL such as https://HOST, with no space",
    r"InvalidHeaderValue": "Remove the line break from the credentials",
    r"without LOCATION|AuthorizationHeaderMalformed": "Set AWS_REGION to the bucket's region",
    r"S3 error.*/latest/(api/token|meta-data)": (
        "No credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or install "
        "boto3 to use a profile of ~/.aws"
    ),
    r"Azure error: (Account must be specified|Error performing token request)": (
        "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY, "
        "AZURE_STORAGE_SAS_TOKEN or, after `az login`, AZURE_USE_AZURE_CLI=true"
    ),
    r"GCS error: Error performing token request": (
        "Set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file, or run "
        "`gcloud auth application-default login`"
    ),
    r"NoSuchBucket|ContainerNotFound": "There is no such bucket: create it",
    r"conditional put is disabled": "A store needs create-only puts: unset AWS_CONDITIONAL_PUT",
    r"Unable to rename file: Operation not (permitted|supported)": (
        "A folder must be on a file system with hard links, which make its puts create-only. For "
        "a mounted bucket, give the bucket's own URL"
    ),
}
"""What to do, by a pattern in the error's message. obstore has one type for nearly all of these."""
REFUSALS = (
    *(exceptions.PermissionDeniedError, exceptions.UnauthenticatedError),
    *(exceptions.NotSupportedError, exceptions.UnknownConfigurationKeyError),
    *(FileNotFoundError, PermissionError, ValueError, NotImplementedError),
)
"""The errors whose cause is in the user's settings or rights, and not in the store's health."""
_SECRET = re.compile(r"(?is)key|token|credential|service_account|connection|authoriz|://.*[@?]")
"""What marks a setting as secret, in its name or its value."""


def explain(error: BaseException, settings: Mapping[str, Any]) -> str:
    """The error on one line, without the server's XML, a URL's credentials or a secret setting."""
    clouds = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "AZURE_", "GOOGLE_"))}
    message, _, dump = _hide(clouds | dict(settings), str(error)).partition("Debug source")
    message = re.sub(r"(?s)<(?:\?xml|Error).*<Message>([^<\n]*).*", r"\1", message)
    cause = re.findall(r'message: "([^"]*)"', dump)[-1:]  # Only this has "Connection refused".
    line = re.sub(r"(?<=://)[^\s?]*@|\?\S+", "", ": ".join([message.strip(), *cause]))
    return f"{' '.join(line.split()).rstrip('.')}. {remedy(error)}".removesuffix(". ")


def _hide(settings: Mapping[str, Any], text: str) -> str:
    """Put the names of the secret settings in place of their values."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            text = _hide(value, text)
        elif isinstance(value, str) and len(value) > 5 and _SECRET.search(f"{name} {value}"):
            text = text.replace(value, f"[{name}]")
    return text


def remedy(error: BaseException) -> str:
    message = str(error).partition("Debug source")[0]
    return next((cure for sign, cure in _REMEDIES.items() if re.search(sign, message, re.S)), "")
