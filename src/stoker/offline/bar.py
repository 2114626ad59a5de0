from stoker.progress import UseTqdm as UseTqdm
from stoker.progress import prompt_progress as prompt_progress
