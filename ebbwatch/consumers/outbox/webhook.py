"""Alerts as Standard Webhooks."""

import hmac
import time
from base64 import b64encode
from hashlib import blake2b

import msgspec

from ebbwatch.consumers.outbox.http_sink import HttpSink
from ebbwatch.events.alerts import Alert
from ebbwatch.settings import signing_keys


class Webhook(HttpSink):
    def tell(self, alert: Alert, told_severity: str | None) -> None:
        body = msgspec.json.encode(alert)
        message_id = f"{alert.id}-{blake2b(body, digest_size=6).hexdigest()}"  # the same for every repeat
        timestamp = str(int(time.time()))
        signed = f"{message_id}.{timestamp}.".encode() + body
        signatures = (b64encode(hmac.digest(key, signed, "sha256")) for key in signing_keys(self.route.secret or ""))
        headers = {
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{signature.decode()}" for signature in signatures),
        }
        self.poster.post(self.route.url, body, headers)
