"""Moved to stoker.store.settings."""

from stoker.store.settings import FILE_KEYS as FILE_KEYS
from stoker.store.settings import READ_SECONDS as READ_SECONDS
from stoker.store.settings import STORE_KEYS as STORE_KEYS
from stoker.store.settings import read as read
from stoker.store.settings import settings as settings
