"""Logs in to Amazon MSK with IAM. AWS's signer turns the process's AWS credentials into OAUTHBEARER tokens."""

import logging
import threading
from typing import Any

from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token_from_credentials_provider
from botocore import exceptions
from botocore.credentials import CredentialProvider, ReadOnlyCredentials, RefreshableCredentials
from botocore.session import Session

from ....store.errors import Halt, OmnifeedError, Reason
from .errors import KafkaUnreachable

log = logging.getLogger("omnifeed")

_NO_ANSWER = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.CredentialRetrievalError)
_TRY_LATER = ("Throttling", "IDPCommunicationError")


class MskIam(CredentialProvider):
    """Threads may share it: librdkafka asks for each client's next token on a thread of its own."""

    def __init__(self, region: str) -> None:
        super().__init__()
        self._region = region
        self._lock = threading.Lock()
        self._credentials: Any = None

    def client_settings(self) -> dict[str, Any]:
        # Without a token, a new client waits for ten seconds and then hides the cause. So find it out first.
        self._token()
        return {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER", "oauth_cb": self._renew}

    def load(self) -> ReadOnlyCredentials:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The credentials for the signer.

        A role's credentials are kept, and refresh themselves. Looking them up again would give the role's session
        another name, and MSK refuses a connection whose principal changes. Plain keys are read again, since
        they may have been rotated.
        """
        with self._lock:
            if not isinstance(self._credentials, RefreshableCredentials):
                session = Session()
                session.set_config_variable("region", session.get_config_variable("region") or self._region)
                self._credentials = session.get_credentials()
            if self._credentials is None:
                raise exceptions.NoCredentialsError
            return self._credentials.get_frozen_credentials()

    def _renew(self, _: str) -> tuple[str, float]:
        try:
            return self._token()
        except OmnifeedError as error:
            log.warning("%s", error)  # librdkafka drops the error, and asks again in ten seconds.
            raise

    def _token(self) -> tuple[str, float]:
        """A token, and the time in seconds at which it expires."""
        try:
            token, expires_ms = generate_auth_token_from_credentials_provider(self._region, self)
        # botocore raises the built-in errors for a token file that is missing, and for keys that are empty or expired.
        except (exceptions.BotoCoreError, exceptions.ClientError, OSError, RuntimeError, ValueError) as error:
            problem = f"Cannot get AWS credentials for kafka.aws_msk_iam: {str(error).rstrip('.')}."
            if _may_pass(error):
                raise KafkaUnreachable(f"{problem} Try again.") from error
            raise Halt(
                Reason.DENIED,
                f"{problem} Give the process an IAM role, or set AWS_PROFILE, or set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY.",
            ) from error
        return token, expires_ms / 1000


def _may_pass(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status >= 500 or error.response.get("Error", {}).get("Code") in _TRY_LATER
    return isinstance(error, _NO_ANSWER)
