from stoker.args.keywords import ENGINE_FLAGS as ENGINE_FLAGS
from stoker.args.keywords import KEYWORDS as KEYWORDS
from stoker.args.keywords import add_engine_flags as add_engine_flags
from stoker.args.keywords import as_keywords as as_keywords
from stoker.args.keywords import look_up_keyword as look_up_keyword
from stoker.args.keywords import resolve_keywords as resolve_keywords
