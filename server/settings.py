"""Every setting, declared once. A flag beats a REDPOLL_* variable, which beats the config file."""

import argparse
import dataclasses
import os
import tomllib
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError
from pydantic.fields import FieldInfo

from ..model.checkpoint.locate import locate
from ..model.errors import StartupError
from ..model.options import BackendName, BackendOptions, DtypeName, Quantization
from .ipc.messages import Load
from .logs import LogFormat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DAY = 86_400


def split_commas(value: Any) -> Any:
    """A list may be given as one string, with commas between its items."""
    if not isinstance(value, str):
        return value
    items = [item.strip() for item in value.split(",")]
    return [item for item in items if item]


Seconds = Annotated[float, Field(gt=0, le=DAY)]
Strings = Annotated[list[str], BeforeValidator(split_commas)]


class Settings(BaseModel):
    """Each field is a flag, a variable and a key of the config file. Its description is the flag's help."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: Strings = Field(
        [DEFAULT_MODEL], min_length=1, description="folders, GGUF files, or hub names, each with any :TAG and @REVISION"
    )
    alias: Strings = Field([], description="another name for the first model, or NAME=MODEL; may be repeated")

    # Who may call
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="the port to listen on; 0 picks a free one")
    api_key: Strings = Field([], description="a key that callers must send; may be repeated, or separated by commas")
    allow_anonymous: bool = Field(False, description="listen beyond loopback even with no key")
    allowed_host: Strings = Field([], description="a Host, besides localhost, that is served with no key; * for any")
    cors_origin: Strings = Field([], description="a web origin that may call the API; * for any")

    # Inputs
    max_context: PositiveInt | None = Field(None, description="the most tokens in a prompt plus its reply")
    chat_template: Path | None = Field(None, description="a Jinja file to use in place of the model's template")
    truncate: bool = Field(False, description="cut an input to embed or rank that is too long, and do not refuse it")

    # The engine
    backend: BackendName = Field("auto", description="which kernels run the model")
    dtype: DtypeName = Field("auto", description="auto keeps weights and cache in 16 bits")
    quantize: Quantization = Field("none", description="round the weights at load, at some cost in accuracy")
    draft_model: str | None = Field(None, description="a small model with the same vocabulary, to guess tokens")
    speculation: Literal["on", "off"] = Field("on", description="check guessed tokens in spare rows of a step")
    cache_tokens: PositiveInt | None = Field(None, description="the size of the KV cache")
    step_tokens: PositiveInt | None = Field(None, description="the most tokens computed in one step")
    threads: PositiveInt | None = Field(None, description="threads for the CPU back end")
    gpu_memory_fraction: float = Field(0.9, gt=0, le=1, description="the share of a GPU's free memory to use")

    # Running a service
    max_requests: PositiveInt = Field(512, description="requests in progress, running or queued, before a 429")
    client_timeout: Seconds = Field(30, description="seconds before a client that stops reading or sending is dropped")
    step_timeout: Seconds = Field(120, description="seconds without progress before the engine counts as hung")
    drain_seconds: float = Field(30, ge=0, le=DAY, description="how long open requests may go on after SIGTERM")
    log_format: LogFormat = Field("text", description="the form of the lines on standard error")
    replicas: PositiveInt | None = Field(None, description="run this many engines on Ray Serve")
    ray_address: str | None = Field(None, description="a Ray cluster to join, in place of a local Ray")

    def names(self) -> list[list[str]]:
        """For each model, its own name and then its aliases."""
        names_by_model = {model: [model] for model in self.model}
        for alias in self.alias:
            name, _, target = alias.partition("=")
            model = target or self.model[0]
            if model not in names_by_model:
                raise StartupError(f"the alias {name} is for {model}, which is not served")
            if name != model:
                names_by_model[model].append(name)
        all_names = [name for names in names_by_model.values() for name in names]
        if has_repeats(self.model) or has_repeats(all_names):
            raise StartupError("a model or an alias is named twice")
        return list(names_by_model.values())

    def load(self) -> Load:
        """The message that tells an engine what to load. It downloads all but the weights, if need be."""
        option_names = {option.name for option in dataclasses.fields(BackendOptions)}
        options = BackendOptions(**self.model_dump(include=option_names))
        speculate = self.speculation == "on"
        sources = [locate(name) for name in self.model]
        draft = locate(self.draft_model) if self.draft_model and speculate else None
        return Load(sources=sources, options=options, speculate=speculate, draft=draft, log_format=self.log_format)


class GivenValue(NamedTuple):
    value: Any
    origin: str  # the flag, variable or key that the user wrote, for an error to name


def has_repeats(names: list[str]) -> bool:
    return len(set(names)) < len(names)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """No flag has a default or checks its value: Settings does both, whichever way a value came."""
    for name, field in Settings.model_fields.items():
        if name == "model":
            parser.add_argument(name, nargs="*", metavar="MODEL", help=help_of(field))
        else:
            parser.add_argument(flag_of(name), help=help_of(field), **argparse_options(field))
    config_help = f"a TOML file of settings, or a preset: {', '.join(presets())}"
    parser.add_argument("--config", metavar="FILE", help=config_help)


def help_of(field: FieldInfo) -> str | None:
    if field.default in (None, [], False):
        return field.description
    return f"{field.description} (default: {field.default})"


def argparse_options(field: FieldInfo) -> dict[str, Any]:
    if get_origin(field.annotation) is list:
        return {"action": "extend", "type": split_commas}
    if field.annotation is bool:
        return {"action": "store_const", "const": True}  # store_true's False would override the variable and the file
    if get_origin(field.annotation) is Literal:
        return {"metavar": "|".join(get_args(field.annotation))}
    return {}


def read_settings(flags: argparse.Namespace) -> Settings:
    config_name = flags.config or os.environ.get("REDPOLL_CONFIG")
    given = given_in_config(config_name) | given_in_environment() | given_in_flags(flags)
    try:
        return Settings.model_validate({name: setting.value for name, setting in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        reason = "there is no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise StartupError(f"{given[name].origin}: {reason}") from None


def given_in_config(config_name: str | None) -> dict[str, GivenValue]:
    given = {}
    for key, value in read_config(config_name).items():
        given[key.replace("-", "_")] = GivenValue(value, origin=f"{key} in {config_name}")
    return given


def given_in_environment() -> dict[str, GivenValue]:
    given = {}
    for name in Settings.model_fields:
        variable = f"REDPOLL_{name.upper()}"
        if os.environ.get(variable):
            given[name] = GivenValue(os.environ[variable], origin=variable)
    return given


def given_in_flags(flags: argparse.Namespace) -> dict[str, GivenValue]:
    given = {}
    for name in Settings.model_fields:
        value = getattr(flags, name)
        if value not in (None, []):
            given[name] = GivenValue(value, origin="MODEL" if name == "model" else flag_of(name))
    return given


def presets() -> dict[str, Traversable]:
    """The config files that come with the package, by name."""
    entries = sorted(files("redpoll.configs").iterdir(), key=lambda entry: entry.name)
    return {entry.name.removesuffix(".toml"): entry for entry in entries if entry.name.endswith(".toml")}


def read_config(name: str | None) -> dict[str, Any]:
    """`name` is a file's path or, if there is no such file, a preset's name."""
    if not name:
        return {}
    path = Path(name).expanduser()
    try:
        file = path if path.is_file() else presets().get(name, path)
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}; the presets are {', '.join(presets())}") from None
    except ValueError as error:
        raise StartupError(f"{name} is not valid TOML in UTF-8: {error}") from None
