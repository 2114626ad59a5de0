"""Moved to stoker.store.settings."""

from stoker.store.settings import UCM_FILE_KEYS as FILE_KEYS
from stoker.store.settings import UCM_READ_SECONDS as READ_SECONDS
from stoker.store.settings import UCM_STORE_KEYS as STORE_KEYS
from stoker.store.settings import parse_ucm_settings as settings
from stoker.store.settings import read_ucm_file as read

__all__ = ["FILE_KEYS", "READ_SECONDS", "STORE_KEYS", "read", "settings"]
