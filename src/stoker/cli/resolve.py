from stoker.args.resolve import resolve as resolve
