"""Classifies the errors of a disk or an object store as missing, denied, transient or corrupt."""

from __future__ import annotations

import errno
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from .errors import Halt, OmnifeedError, Reason, Unreachable, corrupt, scratch_full
from .remedies import BRIDGE, Advice

# Lance reports its errors as text only, so they have to be parsed.
_ANSWER = re.compile(r"Error performing ([A-Z]+) \S+ in [^<]*? non-2xx status code: (\d{3})")
_ERROR_BODY = re.compile(r"(?:<\?xml[^>]*>\s*)?<Error>\s*<Code>(\w+)</Code>(?:\s*<Message>([^<]*))?.*", re.S)
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # S3 sends these with status 400.
_MISSING = re.compile(r"\bNot ?found\b|No such file", re.IGNORECASE)
_NO_BUCKET = re.compile(r"Bucket '[^']*' not found")
_DENIED = re.compile(
    r"403 Forbidden|401 Unauthorized|AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch"
    r"|Permission denied|lacked the necessary privileges"
)
_REMOTE = re.compile(
    r"Generic (S3|GCS|MicrosoftAzure|HTTP)|error sending request|Failed to get AWS credentials"
)
_TRANSIENT = re.compile(r"timed out|Input/output error|Stale file handle|Too many open files|\d attempts")
_NO_SCRATCH = re.compile(r"No space left|Disk quota exceeded|File too large|temporary directory")
_NEWER_FORMAT = ("cannot be read by this version of Lance", "Unknown Lance storage version")
_BAD_OPTION = re.compile(
    r" parse (?!the region)|Invalid Access Key|SAS query pair|parsing an SAS|decode service account file"
)
_GOOGLE_KEY = re.compile(r'"?\{.*private_key.*\}"?', re.S)
_SOURCE_LINE = re.compile(r",? (location: )?/\S+\.rs:\d+:\d+")
_PATH = re.compile(r"(?<!\S)(?!\S*Input/output )\S*/\S*")


class Missing(OmnifeedError):
    """A file is not there. Callers decide whether that is a gap or damage."""


class NoBucket(Unreachable):
    """The endpoint does not know the bucket, which says nothing about the files in it."""


class WrongEndpoint(Halt):
    """The region or the endpoint is wrong.

    This is a `Halt`, because callers take a `UsageError` during a read for a problem with a key or a view.
    """

    def __init__(self, message: str) -> None:
        super().__init__(Reason.SETTINGS, message)


@dataclass(frozen=True)
class _Symptoms:
    """What an error says about its cause. `words` is its text without paths, or empty if it has a status or errno."""

    status: int | None
    code: str | None  # From the body of the reply.
    number: int | None  # The errno.
    words: str
    in_listing: bool

    @classmethod
    def of(cls, error: BaseException, root: str) -> _Symptoms:
        whole = _SOURCE_LINE.sub("", str(error))
        answer = _ANSWER.search(whole)
        body = _ERROR_BODY.search(whole)
        status = int(answer[2]) if answer else None
        number = getattr(error, "errno", None)
        return cls(
            status=status,
            code=body[1] if body else None,
            number=number,
            words="" if status or number else _without_paths(whole, root),
            in_listing="Error performing list request" in whole,
        )

    def is_scratch_full(self) -> bool:
        if self.number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
            return True
        return bool(_NO_SCRATCH.search(self.words))

    def is_denied(self) -> bool:
        if self.number == errno.EACCES or self.status in (401, 403) or self.code in _BAD_TOKEN:
            return True
        return bool(_DENIED.search(self.words))

    def is_wrong_region(self) -> bool:
        return self.code == "AuthorizationHeaderMalformed" or "redirect without LOCATION" in self.words

    def is_missing_bucket(self) -> bool:
        # Listing a folder that is not there succeeds, so a 404 is about the bucket, or comes from a gateway.
        if self.status == 404 and self.in_listing and self.code != "NoSuchKey":
            return True
        return self.code in ("NoSuchBucket", "ContainerNotFound") or bool(_NO_BUCKET.search(self.words))

    def is_missing_file(self) -> bool:
        if self.number in (errno.ENOENT, errno.ENOTDIR) or self.status == 404:
            return True
        if _REMOTE.search(self.words):  # In such an error, "not found" may be about a credentials file.
            return False
        return bool(_MISSING.search(self.words))

    def is_newer_format(self) -> bool:
        return any(sign in self.words for sign in _NEWER_FORMAT)

    def is_transient(self) -> bool:
        if self.status == 416:  # The file is shorter than its metadata says.
            return False
        return bool(self.status or self.number or _REMOTE.search(self.words) or _TRANSIENT.search(self.words))


def translate(error: BaseException, what: str, root: str) -> OmnifeedError:
    """Classifies an error by its HTTP status or errno, and by its text only if it has neither."""
    symptoms = _Symptoms.of(error, root)
    text = describe(error)
    if about_setup := _setup_error(symptoms, what, text, root):
        return about_setup
    if symptoms.is_missing_file():
        return Missing(f"A file of {what} is missing: {text}")
    if symptoms.is_newer_format():
        return Halt(
            Reason.UNKNOWN_FORMAT, f"A newer Lance wrote {what}: {text}. Upgrade omnifeed and pylance."
        )
    if "Offset overflow" in symptoms.words:
        return Halt(
            Reason.LIMIT,
            f"Neighbouring rows of {what} hold over 2 GiB in one column, far more than a sample of it showed.",
            Advice(
                "Leave the property out with select.exclude_properties, or shorten those values and run ",
                BRIDGE,
                ".",
                without_kafka="Leave the property out with select.exclude_properties, or shorten those values.",
            ),
        )
    if symptoms.is_transient():
        return Unreachable(f"Cannot read {what}: {text}. Check the storage, then try again.")
    return corrupt(f"Cannot decode {what}: {text}")


def _setup_error(symptoms: _Symptoms, what: str, text: str, root: str) -> OmnifeedError | None:
    """The error for a cause in the machine or the settings, which says nothing about the file that was read."""
    if symptoms.is_scratch_full():
        return scratch_full(f"Cannot write to the scratch folder: {text}")
    if symptoms.is_denied():
        return Halt(
            Reason.DENIED,
            f"The storage refused to let omnifeed read {what}: {text}. "
            "Check the credentials, and give them permission to read and list.",
        )
    if symptoms.is_wrong_region():
        return WrongEndpoint(f"Cannot read {what}: {text}. Check aws_region in source.storage_options.")
    if "HTTP error: builder error" in symptoms.words:
        endpoint = "aws_endpoint" if root.startswith("s3") else "the endpoint"
        return WrongEndpoint(
            f"Cannot read {what}: {text}. Check {endpoint} in source.storage_options; "
            "one that starts with http:// needs allow_http: true."
        )
    if symptoms.is_missing_bucket():
        return NoBucket(f"Cannot find the bucket of {what}: {text}. Check the path and the endpoint.")
    return None


def is_bodyless_400(error: BaseException) -> bool:
    """Whether a HEAD request got status 400, which has several causes and no body to tell them apart."""
    answer = _ANSWER.search(str(error))
    return answer is not None and answer.groups() == ("HEAD", "400")


def is_about_options(error: BaseException, root: str) -> bool:
    """Whether a failure to make a client comes from its settings, and not from the network."""
    if _GOOGLE_KEY.search(str(error)):
        return True
    words = _without_paths(str(error), root)
    return bool(_BAD_OPTION.search(words)) or not (_REMOTE.search(words) or _TRANSIENT.search(words))


def _without_paths(text: str, root: str) -> str:
    """Removes paths, so that a table called `not found` or `login_attempts` cannot affect the classification."""
    folder = unquote(urlsplit(root).path) if "://" in root else root
    if " " in folder:
        text = text.replace(folder.lstrip("/"), "/")
    return _PATH.sub("", text)


def describe(error: BaseException) -> str:
    """Returns the error's text for a message, without secrets.

    Most of an S3 error body is cut, as it can quote the session token. Google's client quotes
    a service account's key that it cannot decode, or that was given in place of a path.
    """
    text = _GOOGLE_KEY.sub("***", _SOURCE_LINE.sub("", str(error)))
    text = _ERROR_BODY.sub(lambda body: ": ".join(filter(None, body.groups())), text).strip().rstrip(".")
    return text if len(text) <= 600 else f"{text[:300]} … {text[-300:]}"
