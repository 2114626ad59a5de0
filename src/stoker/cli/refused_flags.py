from stoker.args.refused_flags import LORA as LORA
