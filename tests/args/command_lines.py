"""Helpers that resolve a command line, written as a user would type it."""

import shlex

import pytest

from stoker.args.resolve import resolve
from stoker.config import Config
from stoker.errors import UsageError


def config_of(line: str, **environ: str) -> Config:
    return resolve(shlex.split(line), environ).config


def notices_of(line: str, **environ: str) -> list[str]:
    return resolve(shlex.split(line), environ).notices


def error_of(line: str, **environ: str) -> str:
    with pytest.raises(UsageError) as caught:
        resolve(shlex.split(line), environ)
    return str(caught.value)
