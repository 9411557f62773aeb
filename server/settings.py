"""Every setting, declared once. A flag beats a REDPOLL_* variable, which beats the config file."""

import argparse
import dataclasses
import os
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from ..model.checkpoint.locate import locate
from ..model.errors import StartupError
from ..model.options import BackendName, BackendOptions, DtypeName, Quantization
from .ipc.messages import Load
from .logs import LogFormat


def split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Seconds = Annotated[float, Field(gt=0, le=86_400)]
Strings = Annotated[list[str], BeforeValidator(split_commas)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Strings = Field(
        [DEFAULT_MODEL], min_length=1, description="local folders, or hub names, each with any @REVISION"
    )
    alias: Strings = Field([], description="another name for the first model, or NAME=MODEL; may be repeated")
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="the port to listen on; 0 picks a free one")
    api_key: Strings = Field([], description="a key that callers must send; may be repeated, or separated by commas")
    allow_anonymous: bool = Field(False, description="listen beyond loopback even with no key")
    allowed_host: Strings = Field([], description="a Host, besides localhost, that is served with no key; * for any")
    cors_origin: Strings = Field([], description="a web origin that may call the API; * for any")
    max_context: PositiveInt | None = Field(None, description="the most tokens in a prompt plus its reply")
    chat_template: Path | None = Field(None, description="a Jinja file to use in place of the model's template")
    truncate: bool = Field(False, description="cut an input to embed or rank that is too long, and do not refuse it")
    backend: BackendName = Field("auto", description="which kernels run the model")
    dtype: DtypeName = Field("auto", description="auto keeps weights and cache in 16 bits")
    quantize: Quantization = Field("none", description="int8 halves the weights, at a small cost in accuracy")
    draft_model: str | None = Field(None, description="a small model with the same vocabulary, to guess tokens")
    speculation: Literal["on", "off"] = Field("on", description="check guessed tokens in spare rows of a step")
    cache_tokens: PositiveInt | None = Field(None, description="the size of the KV cache")
    step_tokens: PositiveInt | None = Field(None, description="the most tokens computed in one step")
    threads: PositiveInt | None = Field(None, description="threads for the CPU back end")
    gpu_memory_fraction: float = Field(0.9, gt=0, le=1, description="the share of a GPU's free memory to use")
    max_requests: PositiveInt = Field(512, description="requests in progress, running or queued, before a 429")
    client_timeout: Seconds = Field(30, description="seconds before a client that stops reading or sending is dropped")
    step_timeout: Seconds = Field(120, description="seconds without progress before the engine counts as hung")
    drain_seconds: float = Field(30, ge=0, le=86_400, description="how long open requests may go on after SIGTERM")
    log_format: LogFormat = Field("text", description="the form of the lines on standard error")
    replicas: PositiveInt | None = Field(None, description="run this many engines on Ray Serve")
    ray_address: str | None = Field(None, description="a Ray cluster to join, in place of a local Ray")

    def names(self) -> list[list[str]]:
        """Each model's own name, then its aliases."""
        names = {model: [model] for model in self.model}
        for alias in self.alias:
            name, _, model = alias.partition("=")
            if (model := model or self.model[0]) not in names:
                raise StartupError(f"the alias {name} is for {model}, which is not served")
            names[model] += [name] * (name != model)
        every = [name for each in names.values() for name in each]
        if len(names) < len(self.model) or len(set(every)) < len(every):
            raise StartupError("a model or an alias is named twice")
        return list(names.values())

    def load(self) -> Load:
        """What an engine needs. It downloads all but the weights, if need be."""
        options = BackendOptions(**self.model_dump(include={each.name for each in dataclasses.fields(BackendOptions)}))
        speculate = self.speculation == "on"
        sources = [locate(name) for name in self.model]
        draft = locate(self.draft_model) if self.draft_model and speculate else None
        return Load(sources, options, speculate, draft, self.log_format)


def add_flags(parser: argparse.ArgumentParser) -> None:
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, [], False) else f" (default: {field.default})"
        options: dict[str, Any] = {"help": f"{field.description}{default}"}
        if name == "model":
            parser.add_argument(name, nargs="*", metavar="MODEL", **options)
            continue
        if get_origin(field.annotation) is list:
            options |= {"action": "extend", "type": split_commas}
        elif field.annotation is bool:
            options |= {"action": "store_const", "const": True}
        elif get_origin(field.annotation) is Literal:
            options["metavar"] = "|".join(get_args(field.annotation))
        parser.add_argument(f"--{name.replace('_', '-')}", **options)
    parser.add_argument(
        "--config", metavar="FILE", help=f"a TOML file of settings, or a preset: {', '.join(presets())}"
    )


def read_settings(flags: argparse.Namespace) -> Settings:
    config = flags.config or os.environ.get("REDPOLL_CONFIG")
    # Each value, with how the user wrote its name.
    given = {key.replace("-", "_"): (value, f"{key} in {config}") for key, value in read_config(config).items()}
    for name in Settings.model_fields:
        if value := os.environ.get(variable := f"REDPOLL_{name.upper()}"):
            given[name] = value, variable
        if (value := getattr(flags, name)) not in (None, []):
            given[name] = value, "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
    try:
        return Settings.model_validate({name: value for name, (value, _) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = "there is no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise StartupError(f"{given[str(problem['loc'][0])][1]}: {reason}") from None


def presets() -> dict[str, Any]:
    entries = sorted(files("redpoll.configs").iterdir(), key=lambda entry: entry.name)
    return {entry.name.removesuffix(".toml"): entry for entry in entries if entry.name.endswith(".toml")}


def read_config(name: str | None) -> dict[str, Any]:
    if not name:
        return {}
    path = Path(name).expanduser()
    try:
        return tomllib.loads((path if path.is_file() else presets().get(name, path)).read_text("utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}; the presets are {', '.join(presets())}") from None
    except ValueError as error:
        raise StartupError(f"{name} is not valid TOML in UTF-8: {error}") from None
