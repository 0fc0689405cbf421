"""Checks the version of vLLM or SGLang, and has a running server load a followed folder."""

import json
import os
import re
import sys
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from diloco_sparse.errors import DiLoCoError, MismatchError

_TIMEOUT = 1800
_KEY, _ADMIN_KEY = "DILOCO_SPARSE_SERVER_KEY", "DILOCO_SPARSE_SERVER_ADMIN_KEY"
_VLLM_START = (
    "start it with VLLM_SERVER_DEV_MODE=1 and "
    """--weight-transfer-config '{"backend": "diloco_sparse"}'"""
)


def require_version(engine: str, oldest: tuple[int, int], newest: tuple[int, ...] = ()) -> None:
    """Check the copy of the engine that runs in this process."""
    found = getattr(sys.modules.get(engine), "__version__", None)
    series = tuple(map(int, re.findall(r"\d+", found)))[:2] if found else oldest
    if not oldest <= series <= (newest or series):
        later = f"up to {newest[0]}.{newest[1]}" if newest else "or later"
        raise ValueError(f"{engine} {found} cannot follow: install {oldest[0]}.{oldest[1]} {later}")


class ServerError(DiLoCoError):
    """The server did not answer, or failed. Another try may work."""


class _Server:
    def __init__(self, url: str, folder: Path) -> None:
        if "@" in url:
            raise MismatchError(f"a server's URL takes no password; put its key in ${_KEY}")
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.folder = folder.expanduser().absolute()

    def _call(self, route: str, body: object = None, hint: str = "", variable: str = _KEY) -> Any:
        """A GET, or with a body a POST. A proxy in the environment is for the store alone."""
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get(variable) or os.environ.get(_KEY):
            headers["Authorization"] = " ".join(["Bearer", *key.split()])
        data = None if body is None else json.dumps(body).encode()
        try:
            request = Request(self._url + route, data, headers)
            with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT) as response:
                return dict(json.load(response))
        except HTTPError as error:
            answer = " ".join(error.read(300).decode(errors="replace").split())
            cause = f"HTTP {error.code}, {answer}" + (hint and f"; {hint}")
            if error.code in (401, 403):
                raise MismatchError(f"{route}: {cause}; put its key in ${variable}") from None
        except (OSError, HTTPException, ValueError, TypeError) as error:
            cause = str(getattr(error, "reason", error))
        raise ServerError(f"{self._url}{route}: {cause}")


class Vllm(_Server):
    _may_be_paused = True
    """Whether a load may have been cut short, be it an earlier process's."""

    def version(self) -> object:
        version = self._call("/weight_info", hint=_VLLM_START).get("weight_version")
        if self._may_be_paused and self._call("/is_paused").get("is_paused"):
            self._call("/resume", {})
        self._may_be_paused = False
        return version

    def load(self, digest: str, version: str) -> None:
        folder = {"folder": str(self.folder)}
        self._call("/init_weight_transfer_engine", {"init_info": folder}, _VLLM_START)
        try:
            self._may_be_paused = True
            # Requests wait, and those under way are computed again without the old weights' caches.
            self._call("/pause?mode=keep&clear_cache=true", {})
            with suppress(ServerError):  # An update that was left open serves as well.
                self._call("/start_weight_update", {})
            self._call("/update_weights", {"update_info": folder | {"digest": digest}})
            self._call("/finish_weight_update", {"weight_version": version})
        finally:  # This is safe, as a worker holds one whole version or has stopped.
            self._call("/resume", {})


class Sglang(_Server):
    def version(self) -> object:
        return self._call("/model_info").get("weight_version")

    def load(self, digest: str, version: str) -> None:
        if self._call("/server_info").get("hicache_storage_backend"):
            raise MismatchError("--hicache-storage-backend keeps old weights' caches; leave it out")
        request = {"model_path": str(self.folder), "weight_version": version}
        hint = "SGLang needs --admin-api-key, and must see the folder"
        self._call("/update_weights_from_disk", request, hint, _ADMIN_KEY)


def serve(server: Vllm | Sglang, step: int, digest: str) -> None:
    """Have the server load its folder, which holds this publication, unless it has done so."""
    if (server.folder / "adapter_config.json").exists():
        raise MismatchError("the store holds an adapter; publish the merged model for a server")
    if server.version() != (version := f"step-{step}-{digest}"):  # It may have restarted.
        server.load(digest, version)
