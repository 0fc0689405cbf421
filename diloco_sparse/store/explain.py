"""Turns obstore's errors into one line that says what to set.

They have no fields. Only their debug text gives a cause, such as a refused connection.
"""

import re

from obstore import exceptions

_NO_AZURE_ACCOUNT = (
    "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY, "
    "AZURE_STORAGE_SAS_TOKEN or, after `az login`, AZURE_USE_AZURE_CLI=true"
)
_REMEDIES = {
    r"S3 error.*BadScheme": "The endpoint is plain HTTP: set AWS_ALLOW_HTTP=true",
    r"Azure error.*BadScheme": "The endpoint is plain HTTP: set AZURE_ALLOW_HTTP=true",
    r"GCS error.*BadScheme": "The endpoint is plain HTTP: set GOOGLE_ALLOW_HTTP=true",
    r"redirect without LOCATION|AuthorizationHeaderMalformed": (
        "Set AWS_REGION to the bucket's region"
    ),
    r"S3 error.*/latest/(api/token|meta-data)": (
        "No credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or install "
        "boto3 to use a profile of ~/.aws"
    ),
    r"Azure error: (Account must be specified|Error performing token request)": _NO_AZURE_ACCOUNT,
    r"GCS error: Error performing token request": (
        "Set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file, or run "
        "`gcloud auth application-default login`"
    ),
    r"conditional put is disabled": "A store needs create-only puts: unset AWS_CONDITIONAL_PUT",
    r"Unable to rename file: Operation not (permitted|supported)": (
        "A folder must be on a file system with hard links, which make its puts create-only. For "
        "a mounted bucket, give the bucket's own URL"
    ),
}
"""What to do, by a pattern in the error's text."""


_REFUSALS = (
    *(exceptions.PermissionDeniedError, exceptions.UnauthenticatedError),
    *(exceptions.NotSupportedError, exceptions.UnknownConfigurationKeyError),
    *(PermissionError, ValueError, NotImplementedError),
)


def needs_setup(error: Exception) -> bool:
    """Whether the cause is in the user's settings or rights, and not in the store's health."""
    return isinstance(error, _REFUSALS) or _remedy(str(error)) is not None


def explain(error: Exception) -> str:
    """The error on one line, without the server's XML or a URL's signature."""
    summary, _, dump = str(error).partition("Debug source")
    summary = re.sub(r"(?s)<\?xml.*<Message>([^<\n]*).*", r"\1", summary)
    causes = re.findall(r'message: "([^"]*)"', dump)[-1:]
    line = " ".join(re.sub(r"\?\S+", "", ": ".join([summary.strip(), *causes])).split())
    return f"{line.rstrip('.')}. {remedy}" if (remedy := _remedy(str(error))) else line


def _remedy(text: str) -> str | None:
    return next(
        (cure for pattern, cure in _REMEDIES.items() if re.search(pattern, text, re.S)), None
    )
