"""An origin in an S3 bucket, set up by the usual AWS variables."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import IO, TYPE_CHECKING, cast

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from dsec.errors import InvalidSpec
from dsec_fs.store.errors import Missing, OriginFailed
from dsec_fs.store.origin import Listed

if TYPE_CHECKING:
    from obstore.store import RetryConfig, S3Config

_URL = r"https?://(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::\d{1,5})?(?:/[\w.~%/-]*)?", "http[s]://HOST[:PORT]"
_REGION = r"[\w.-]+", "a region, such as eu-west-1"
_KEY = r"[ -~]+", "one line of ASCII"
_VARIABLES = (
    ("AWS_ENDPOINT_URL_S3", "aws_endpoint_url_s3", _URL),
    ("AWS_ENDPOINT_URL", "endpoint", _URL),
    ("AWS_ENDPOINT", "endpoint", _URL),
    ("AWS_REGION", "region", _REGION),
    ("AWS_DEFAULT_REGION", "region", _REGION),
    ("AWS_ACCESS_KEY_ID", "access_key_id", _KEY),
    ("AWS_SECRET_ACCESS_KEY", "secret_access_key", _KEY),
    ("AWS_SESSION_TOKEN", "session_token", _KEY),
)


class S3Origin:
    def __init__(self, url: str, *, retry: bool) -> None:
        bucket, _, prefix = url[len("s3://") :].strip("/").partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise InvalidSpec(f"store: {url!r} names no bucket; write s3://bucket/prefix")
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        config = _read_variables()
        endpoint = config.get("aws_endpoint_url_s3") or config.get("endpoint", "")
        retries: RetryConfig = {"max_retries": 12 if retry else 0, "retry_timeout": timedelta(seconds=60)}
        with self._doing("open", "the bucket"):
            self._bucket = S3Store(
                bucket,
                prefix=prefix or None,
                config=cast("S3Config", config),
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": "300s",
                    "read_timeout": "60s" if retry else "10s",
                },
                retry_config=retries,
            )

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes:
        with self._doing("read", key):
            if length is None:
                return bytes(obstore.get(self._bucket, key).bytes())[start:]
            try:
                return bytes(obstore.get_range(self._bucket, key, start=start, length=length))
            except BaseError as error:
                if "416 Range Not Satisfiable" in str(error):
                    return b""
                raise

    def put(self, key: str, data: bytes | IO[bytes]) -> None:
        # In one piece: the parts of a killed upload would stay in the bucket, where no listing shows them.
        with self._doing("write", key):
            obstore.put(
                self._bucket, key, data if isinstance(data, bytes) else data.read(), use_multipart=False
            )

    def stat(self, key: str) -> Listed:
        with self._doing("read", key):
            found = obstore.head(self._bucket, key)
        return Listed(key, found["size"], found["last_modified"].timestamp())

    def delete(self, keys: Iterable[str]) -> None:
        if keys := list(keys):
            with self._doing("delete", keys[0]):
                obstore.delete(self._bucket, keys)

    def list(self, folder: str) -> Iterator[Listed]:
        with self._doing("list", folder):
            for batch in obstore.list(self._bucket, folder, chunk_size=1000):
                for found in batch:
                    yield Listed(found["path"], found["size"], found["last_modified"].timestamp())

    @contextlib.contextmanager
    def _doing(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and verb == "read" and "NoSuchBucket" not in str(error):
                raise Missing(f"{key} is missing from the store {self.url}") from None
            raise OriginFailed(f"cannot {verb} {key} in the store {self.url}: {_cause(error)}") from error


def _read_variables() -> dict[str, str]:
    """Checked here, since obstore panics on what does not fit in a URL or a header."""
    config: dict[str, str] = {}
    for variable, setting, (pattern, form) in _VARIABLES:
        if setting not in config and (value := os.environ.get(variable, "").strip()):
            if not re.fullmatch(pattern, value, re.ASCII):
                raise InvalidSpec(f"{variable} must be {form}")  # the value may be a secret
            config[setting] = value
    return config


def _cause(error: Exception) -> str:
    """One line out of obstore's page of text."""
    if answer := re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", str(error), re.DOTALL):
        return f"{answer[1]}: {answer[2]}"
    summary = re.sub(r"^Generic \w+ error: | in [\d.]+\S?s\b", "", str(error).partition("\n")[0])
    return ": ".join([summary, *re.findall(r'message: "(.*)"', str(error))[:1]])
