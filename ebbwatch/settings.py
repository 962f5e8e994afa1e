"""Settings, from flags, then EBBWATCH_* variables, then ebbwatch.toml."""

import fnmatch
import re
import tomllib
from base64 import b64decode
from contextlib import suppress
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from ebbwatch.errors import EbbwatchError
from ebbwatch.events.times import check_timezone

SITE_FIELDS = ("timezone", "holidays", "currency", "rates", "false_alerts_per_day")


class Route(BaseModel):
    """One receiver, and the alerts that go to it."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]{1,40}$")
    alertmanager: str | None = Field(default=None, repr=False)  # a URL may hold a password or a token
    webhook: str | None = Field(default=None, repr=False)
    secret: str | None = Field(default=None, repr=False)
    kinds: list[str] = ["*"]
    min_severity: Literal["info", "warning", "critical"] = "info"
    stale_after_s: PositiveFloat = 3600  # what had been over for this long when it was scored is not sent
    refresh_s: PositiveFloat = 60

    @property
    def url(self) -> str:
        return self.webhook or self.alertmanager or ""

    @property
    def queue(self) -> str:
        """Its name in the outbox, in logs and in metrics. It outlasts a change of URL."""
        return "-".join(filter(None, ["webhook" if self.webhook else "alertmanager", self.name]))

    @model_validator(mode="after")
    def _one_url(self) -> Self:
        if bool(self.webhook) == bool(self.alertmanager):
            raise ValueError("give a route either a webhook or an alertmanager URL")
        with suppress(ValueError):
            url = urlsplit(self.url)
            if url.scheme in ("http", "https") and url.hostname and url.port != 0 and self.url.isprintable():
                return self
        raise ValueError(f"write the URL of {self.queue} like https://HOST:PORT/PATH")

    @field_validator("kinds")
    @classmethod
    def _known_kinds(cls, patterns: list[str]) -> list[str]:
        from ebbwatch.events.stream import STREAMS

        for pattern in patterns:
            if not fnmatch.filter(STREAMS.alert_kinds, pattern):
                raise ValueError(f"{pattern!r} matches no kind of alert; they are {', '.join(STREAMS.alert_kinds)}")
        return patterns


def signing_keys(secret: str) -> list[bytes]:
    """Several secrets, separated by spaces, let a receiver change over without a gap."""
    with suppress(ValueError):
        keys = [b64decode(each.removeprefix("whsec_"), validate=True) for each in secret.split()]
        if keys and all(24 <= len(key) <= 64 for key in keys):
            return keys
    raise ValueError('a webhook needs a secret: set EBBWATCH_WEBHOOK_SECRET="whsec_$(openssl rand -base64 32)"')


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="EBBWATCH_", env_ignore_empty=True, toml_file="ebbwatch.toml", hide_input_in_errors=True
    )

    kafka: str | None = None
    state: str = Field("ebbwatch.db", repr=False)  # a Redis URL may hold a password
    namespace: str = Field("ebbwatch", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")
    partitions: int = Field(32, ge=1, le=4096)

    kafka_tls: bool | None = None  # None is on if any setting below is given
    kafka_ca_file: str | None = None
    kafka_cert_file: str | None = None
    kafka_key_file: str | None = None
    kafka_key_password: str | None = Field(None, repr=False)
    kafka_username: str | None = None
    kafka_password: str | None = Field(None, repr=False)
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"

    alertmanager: str | None = Field(None, repr=False)  # URLs, separated by commas: every instance gets every alert
    webhook: str | None = Field(None, repr=False)
    webhook_secret: str | None = Field(None, repr=False)
    routes: list[Route] = []
    scores_topic: bool = False

    read_token: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)  # for `serve`
    write_token: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)

    metrics: str | None = Field(None, pattern=r"^(off|(.+:)?\d{1,5})$")  # None is the first free default port
    log_format: Literal["text", "json"] = "text"
    session_s: float = Field(10, ge=1, le=300)  # how long a dead worker keeps its partitions
    stall_s: PositiveFloat = 30  # how long a worker may fail to advance and still be healthy
    silence_s: PositiveFloat | None = None  # how long a feed may be quiet; None learns it

    # None leaves the value to the model, and to the default where there is no model.
    timezone: str | None = None
    holidays: str | None = None
    currency: str | None = Field(None, pattern=r"^[A-Za-z]{3}$")
    rates: dict[str, PositiveFloat] | None = None
    false_alerts_per_day: PositiveFloat | None = None

    @property
    def site_choices(self) -> dict[str, Any]:
        """The site settings that the user has set."""
        return self.model_dump(include=set(SITE_FIELDS), exclude_none=True)

    @property
    def all_routes(self) -> list[Route]:
        """`routes`, and those that `alertmanager` and `webhook` stand for."""
        urls = [url.strip() for url in self.alertmanager.split(",")] if self.alertmanager else []
        routes = [Route(alertmanager=url, name=str(place + 1) if place else None) for place, url in enumerate(urls)]
        routes += [Route(webhook=self.webhook)] if self.webhook else []
        return [each.model_copy(update={"secret": each.secret or self.webhook_secret}) for each in routes + self.routes]

    def topic(self, name: str) -> str:
        return f"{self.namespace}.{name}"

    @field_validator("kafka")
    @classmethod
    def _bare_addresses(cls, servers: str | None) -> str | None:
        """Messages quote this setting, so a login must not get in. Both clients must also read it alike."""
        if not servers:
            return servers
        addresses = [re.sub("(?i)^(plaintext|kafka)://", "", each) for each in servers.replace(",", " ").split()]
        if not addresses or not all(re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?", each) for each in addresses):
            raise ValueError(
                "write it like HOST:9092,HOST:9092; a login goes in EBBWATCH_KAFKA_USERNAME and _PASSWORD, "
                "and TLS is EBBWATCH_KAFKA_TLS=true"
            )
        return ",".join(addresses)

    @field_validator("timezone")
    @classmethod
    def _known_timezone(cls, name: str | None) -> str | None:
        try:
            check_timezone(name)
        except EbbwatchError as error:
            raise ValueError(str(error)) from None
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        routes = self.all_routes
        if len({route.queue for route in routes}) < len(routes):
            raise ValueError("give each route a name of its own")
        for route in routes:
            if route.webhook:
                signing_keys(route.secret or "")
        if bool(self.kafka_username) != bool(self.kafka_password):
            raise ValueError("give both kafka_username and kafka_password, or neither")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, TomlConfigSettingsSource(settings_cls)


def _describe(fault: Any) -> str:
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")]))


def load_settings(**flags: Any) -> Settings:
    """Read the settings. A flag that is None is not set."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        faults = "; ".join(map(_describe, error.errors()))
        raise EbbwatchError(f"Correct this setting in your flags, EBBWATCH_* or ebbwatch.toml. {faults}") from None
    except SettingsError as error:
        raise EbbwatchError(f"Write lists and tables in EBBWATCH_* variables as JSON: {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise EbbwatchError(f"Correct ebbwatch.toml: {error}") from None
