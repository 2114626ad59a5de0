from stoker.engine.generation_config import Defaults as Defaults
from stoker.sampling_params import Knobs as Knobs
