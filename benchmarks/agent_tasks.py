"""Chat requests of the kinds that agents send: an edit of some code, and a form to fill in."""

import calendar
import colorsys
import fnmatch
import heapq
import inspect
import random
import statistics
import string
from collections.abc import Callable
from typing import Any, Literal

Task = Literal["edit", "schema"]

# Functions of Python's own library, each with a name in it and what that should become.
EDITS: list[tuple[Callable[..., object], str, str]] = [
    (colorsys.rgb_to_hsv, "maxc", "largest"),
    (statistics.median, "data", "values"),
    (colorsys.hsv_to_rgb, "i", "sector"),
    (colorsys.rgb_to_hls, "minc", "smallest"),
    (fnmatch.filter, "pat", "pattern"),
    (heapq._siftdown, "newitem", "item"),
    (string.capwords, "sep", "separator"),
    (calendar.timegm, "days", "num_days"),
    (colorsys.yiq_to_rgb, "r", "red"),
]

TICKET_FIELDS: dict[str, dict[str, Any]] = {
    "customer_reported_problem_category": {"enum": ["billing", "delivery", "damage", "other"]},
    "customer_is_asking_for_a_refund": {"type": "boolean"},
    "customer_has_contacted_support_before": {"type": "boolean"},
    "number_of_items_affected_by_the_problem": {"type": "integer", "minimum": 0, "maximum": 99},
    "days_since_the_order_was_placed": {"type": "integer", "minimum": 0, "maximum": 99},
    "overall_sentiment_of_the_message": {"enum": ["angry", "neutral", "happy"]},
    "should_be_escalated_to_a_manager": {"type": "boolean"},
    "recommended_priority_for_the_reply": {"enum": ["low", "normal", "high"]},
}
TICKET_SCHEMA = {
    "type": "object",
    "properties": TICKET_FIELDS,
    "required": list(TICKET_FIELDS),
    "additionalProperties": False,
}

FIELDS: dict[Task, dict[str, Any]] = {
    "edit": {"temperature": 0},
    "schema": {
        "temperature": 0,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "ticket", "schema": TICKET_SCHEMA},
        },
    },
}


def prompt(task: Task, number: int) -> str:
    """The user's message in a server's `number`-th request. Some peers remember earlier answers."""
    if task == "edit":
        function, old, new = EDITS[number % len(EDITS)]
        return (
            f"```python\n{inspect.getsource(function)}```\n\n"
            f"Rename `{old}` to `{new}` in this function. Reply with the whole function only."
        )
    rng = random.Random(number)
    problem = rng.choice(["arrived broken", "never came", "were charged twice"])
    demand = rng.choice(["I want my money back.", "Please send new ones.", "What happens now?"])
    return (
        f"Classify this support ticket as JSON.\n\nI ordered {rng.randint(2, 9)} mugs "
        f"{rng.randint(3, 40)} days ago, and they {problem}. {demand}"
    )
