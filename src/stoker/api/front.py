"""The engine's start-up functions, with the HTTP routes' state added."""

from stoker.api.service import Service
from stoker.control import Start
from stoker.engine.context import check_chat_template, load_engine_context
from stoker.engine.control_loop import run_control_loop

check_template = check_chat_template
obey = run_control_loop


def load(start: Start, common_memory: int | None = None) -> Service:
    return Service.from_engine_context(load_engine_context(start, common_memory))
